#include "ops/elementwise/map_op.h"

#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "math/table.h"
#include "tensor/device_context.h"

namespace fusewise::ops {
namespace {

struct FactsOf {
  template <class Formula>
  static FormulaFacts visit() {
    FormulaFacts facts{Formula::kArity, Formula::kReads, 0};
    if constexpr (requires { Formula::kPasses; }) facts.passes = Formula::kPasses;
    return facts;
  }
};

// From the dtypes alone, so that an element's bits do not depend on its tensor's layout.
Precision forward_precision(const MapCall& map, unsigned read_dtypes, ScalarType usual,
                            ScalarType result) {
  const bool wide_bias = map.bias >= 0 && map.call.tensor(map.bias)->scalar_type() == at::kDouble;
  if (result == at::kDouble || wide_bias || has_bit(read_dtypes, int(DType::Float64))) {
    return Precision::Double;
  }
  const bool one_dtype = result == usual && read_dtypes == 1U << int(engine_dtype(result));
  return one_dtype && result != at::kFloat ? Precision::Short : Precision::Full;
}

}  // namespace

FormulaFacts FormulaFacts::of(FormulaId formula) { return visit_formula<FactsOf>(formula); }

unsigned FormulaFacts::read_for(unsigned output_mask) const {
  unsigned read = 0;
  for (int n = 0; n < arity; ++n) read |= has_bit(output_mask, n) ? reads[n] : 0;
  return read;
}

MapOp::MapOp(Signature signature, Family family, Settings preset, std::string_view parameter)
    : PublicOp(std::move(signature)),
      family_(family),
      parser_(*this, preset, parameter),
      out_dtype_(position_of("out_dtype")),
      backward_(make_map_backward(*this)) {}

Tensors MapOp::run(const Call& call) const {
  const DeviceContext context(call, HostScalars::Allowed);
  const MapCall map = parse(call);
  const ScalarType usual = usual_dtype(map);
  const ScalarType dtype = float_dtype(call, out_dtype_, usual);
  const Order order =
      call.outs.empty() ? map.order() : memory_order(&call.outs[0].toTensor(), map.rank());
  const Shape strides = strides_like(call.tensor(0), map.shape, order);
  Tensors results;
  for (int r = 0; r < signature().results; ++r) {
    results.push_back(context.result(r, map.shape, strides, dtype));
  }
  if (!context.computes() || results[0].numel() == 0) return results;

  Plan plan;
  plan.formula = map.formula;
  plan.options = map.settings.options;
  PlanBuilder builder(plan, concrete(map.shape), order);
  for (int r = 0; r < signature().results; ++r) {
    builder.place(slot::kOutput + r, View::to_write(results[r], map.rank()));
  }
  plan.precision = forward_precision(map, map.place_inputs(builder, ~0U), usual, dtype);
  builder.coalesce_dimensions();
  context.engine().map(plan, context.stream());
  return results;
}

InputMask MapOp::saves(const Call& call, InputMask output_mask) const {
  const MapCall map = parse(call);
  const unsigned read = FormulaFacts::of(map.formula).read_for(map.fed_by(output_mask));
  InputMask saved = 0;
  for (int i = 0; i < inputs(); ++i) saved |= InputMask((map.fed_by(1U << i) & read) != 0) << i;
  return saved;
}

Tensors MapOp::gradients(const Call& call, const Tensors&, const Tensors& grads,
                         InputMask output_mask) const {
  Tensors found(inputs());
  // An addend's gradient is the incoming one, unless it must be summed or cast. Exactly then the
  // addend's stand-in (dispatch/autograd.cpp) is another tensor than the incoming gradient.
  const unsigned passes =
      family_ == Family::Arithmetic ? FormulaFacts::of(parse(call).formula).passes : 0;
  for (int i = 0; i < inputs(); ++i) {
    if (!has_bit(output_mask & passes, i) || !call.tensor(i)->is_same(grads[0])) continue;
    found[i] = grads[0];
    output_mask &= ~(1U << i);
  }
  if (output_mask == 0) return found;

  Tensors computed = backward_->dispatch(backward_arguments(grads, call.args, output_mask));
  for (int i = 0; i < inputs(); ++i) {
    if (has_bit(output_mask, i)) found[i] = std::move(computed[i]);
  }
  return found;
}

Tensors MapOp::with_tangents(const Call& call, c10::function_ref<Tensors()> fused) const {
  Tensors results = fused();
  Stack primals = call.args.vec();
  Tensors tangents(inputs());
  for (int i = 0; i < inputs(); ++i) {
    const Tensor* input = call.tensor(i);
    if (!input || !input->_fw_grad(0).defined()) continue;
    tangents[i] = input->_fw_grad(0);
    primals[i] = input->_fw_primal(0);
  }
  const Call primal{*this, primals};
  for (int r = 0; r < int(results.size()); ++r) {
    const Tensor tangent =
        decompose_tangent(parse(primal), tangents, r).to(results[r].scalar_type());
    results[r]._set_fw_grad(tangent.expand_symint(results[r].sym_sizes()), 0,
                            /*is_inplace_op=*/false);
  }
  return results;
}

}  // namespace fusewise::ops
