#include "ops/rowwise/row_op.h"

#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "ops/rowwise/fp8_norm.h"
#include "tensor/keep.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

Declaration row_declaration(const RowOpEntry& entry) {
  const RowFormulaInfo formula = RowFormulaInfo::of(entry.formulas.forward);
  return {.name = entry.name,
          .inputs = tensor_inputs(entry.formulas.forward),
          .options = "*, " + entry.options + (entry.has_out ? ", ScalarType? out_dtype=None" : ""),
          .results = {formula.outputs.begin(), formula.outputs.end()},
          .reduction = kAlongRows,
          .has_out = entry.has_out};
}

}  // namespace

int index_named(std::span<const OperandInfo> operands, std::string_view name) {
  const auto found = std::ranges::find(operands, name, &OperandInfo::name);
  return found == operands.end() ? -1 : int(found - operands.begin());
}

std::vector<OperandInfo> tensor_inputs(RowFormula formula) {
  std::vector<OperandInfo> inputs;
  for (const OperandInfo& input : RowFormulaInfo::of(formula).inputs) {
    if (input.reads != Reads::PairSign && index_named(inputs, input.name) < 0)
      inputs.push_back(input);
  }
  return inputs;
}

RowParser::RowParser(const Op& op, const RowOpEntry& entry, RowFormula RowFormulas::* direction)
    : formula_(entry.formulas.*direction),
      with_flag_(entry.with_flag.*direction),
      flag_(op.position_of(entry.flag)),
      interleaved_(op.position_of("interleaved")),
      keep_(op.position_of("keep")),
      simplify_(entry.simplify),
      keywords_(op) {
  for (const OperandInfo& input : RowFormulaInfo::of(formula_).inputs) {
    positions_.push_back(op.position_of(input.name));
  }
}

RowParser::Parsed RowParser::parse(const Call& call) const {
  check_dtypes(call);
  check_rank(call, positions_[0], 1);
  Shape shape = broadcast_shape(call);
  check_roles(call, shape, keep_ < 0 ? ~0U : ~(1U << keep_));
  if (keep_ >= 0) check_keep(call, shape);
  const ScalarType dtype = promoted_dtype(call);
  RowCall row{call.option(flag_, false) ? with_flag_ : formula_,
              keywords_.read(call, {.dtype = engine_dtype(dtype)}),
              {},
              shape.back(),
              call.option(interleaved_, false)};
  for (const int position : positions_) row.inputs.push_back(call.tensor_or_undefined(position));
  return {std::move(row), std::move(shape), dtype};
}

void RowParser::run(Parsed parsed, const DeviceContext& context, const Order& order,
                    Tensors results) const {
  if (!context.computes()) return;
  if (simplify_) simplify_(parsed.row, results);
  parsed.row.run(context, concrete(parsed.shape), order, std::move(results));
}

RowOp::RowOp(const RowOpEntry& entry, const Ops& earlier)
    : PublicOp(row_declaration(entry)),
      parser_(*this, entry, &RowFormulas::forward),
      out_dtype_(position_of("out_dtype")) {
  if (entry.after_adding.empty()) {
    own_backward_ = make_row_backward(*this, entry);
    backward_ = own_backward_.get();
  } else {
    backward_ = find_op(earlier, entry.after_adding).backward_ops().at(0);
    sum_result_ = RowFormulaInfo::of(entry.formulas.forward).early_output;
  }
  link_backward(/*has_all_gradients=*/entry.make == nullptr);
}

std::vector<Op*> RowOp::backward_ops() {
  if (!own_backward_) return {};
  return {own_backward_.get()};
}

void RowOp::link_backward(bool has_all_gradients) {
  const Declaration& backward = backward_->declaration();
  for (const OperandInfo& read : backward.inputs) {
    if (read.kind == Kind::Gradient) continue;
    const bool is_sum = sum_result_ >= 0 && is_data(read.role);
    const int result = is_sum ? sum_result_ : index_named(declaration().results, read.name);
    sources_.push_back(result >= 0 ? inputs() + result : position_of(read.name));
    TORCH_CHECK(sources_.back() >= 0, "fusewise.", name(), " has no ", read.name, " for backward");
    saves_ |= InputMask(read.reads != Reads::Nothing) << sources_.back();
  }
  for (const OperandInfo& input : declaration().inputs) {
    // Every addend has the gradient of the sum.
    const bool is_addend = sum_result_ >= 0 && is_data(input.role);
    gradient_of_.push_back(is_addend ? 0 : index_named(backward.results, input.name));
    const bool needs_none = !has_all_gradients || input.reads == Reads::Drawn;
    TORCH_CHECK(gradient_of_.back() >= 0 || needs_none, backward.name, " has no gradient of ",
                input.name);
  }
}

ScalarType RowOp::dtype_of_result(const Call& call, int r, ScalarType usual) const {
  return r == 0 ? float_dtype(call, out_dtype_, usual) : usual;
}

Tensors RowOp::run(const Call& call, const DeviceContext& context) const {
  return run(call, context, /*copies_to_fp8=*/false);
}

Tensors RowOp::run(const Call& call, const DeviceContext& context, bool copies_to_fp8) const {
  RowParser::Parsed parsed = parser_.parse(call);
  const Order order = result_order(call, int64_t(parsed.shape.size()));
  const Shape strides = strides_like(call.tensor(0), parsed.shape, order);
  Tensors made;
  for (int r = 0; r < results(); ++r) {
    made.push_back(
        context.result(r, parsed.shape, strides, dtype_of_result(call, r, parsed.dtype)));
  }
  std::optional<Fp8Results> copy;
  if (copies_to_fp8) parsed.row.fp8 = copy.emplace(context, made[0]).for_engine();
  parser_.run(std::move(parsed), context, order, made);
  if (copy) made.append(copy->finished());
  return made;
}

Tensors RowOp::decompose(const Call& call) const {
  const RowParser::Parsed parsed = parser_.parse(call);
  Tensors made = parsed.row.decompose();
  for (int r = 0; r < results(); ++r) made[r] = made[r].to(dtype_of_result(call, r, parsed.dtype));
  return made;
}

InputMask RowOp::saves(const Call&, InputMask) const { return saves_; }

Tensors RowOp::gradients(const Call& call, const Tensors& results, const Tensors& grads,
                         InputMask output_mask) const {
  InputMask wanted = 0;
  for (int i = 0; i < inputs(); ++i) {
    if (gradient_of_[i] >= 0) wanted |= InputMask(has_bit(output_mask, i)) << gradient_of_[i];
  }
  Tensors computed(backward_->results());
  if (sum_result_ >= 0 && !grads[0].defined()) {
    computed[0] = grads[sum_result_];
  } else if (wanted != 0) {
    Stack others;
    for (const int source : sources_) {
      others.push_back(source < inputs() ? call.args[source] : results[source - inputs()]);
    }
    const auto options_end = out_dtype_ < 0 ? call.args.end() : call.args.begin() + out_dtype_;
    others.insert(others.end(), call.args.begin() + inputs(), options_end);
    Tensors incoming = grads;
    incoming.resize(backward_->inputs() - sources_.size());
    computed = backward_->dispatch(backward_arguments(incoming, others, wanted));
  }
  Tensors found(inputs());
  for (int i = 0; i < inputs(); ++i) {
    // Autograd sums a gradient to a broadcast addend's shape, and casts it.
    if (has_bit(output_mask, i) && gradient_of_[i] >= 0) found[i] = computed[gradient_of_[i]];
  }
  return found;
}

}  // namespace fusewise::ops
