#include "ops/elementwise/map_op.h"

#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "math/elementwise/table.h"

namespace fusewise::ops {
namespace {

struct FactsOf {
  template <class Formula>
  static FormulaFacts visit() {
    static_assert(Formula::kArity + Formula::kResults <= slot::kBias - slot::kInput &&
                      Formula::kBiased <= slot::kOutput - slot::kBias &&
                      std::max(Formula::kArity, Formula::kResults) <= slot::kSum - slot::kOutput,
                  "a plan has too few slots for this formula");
    FormulaFacts facts{Formula::kArity, Formula::kReads, 0, false};
    facts.gradient_is_zero = requires { requires Formula::kGradientIsZero; };
    if constexpr (requires { Formula::kPasses; }) facts.passes = Formula::kPasses;
    return facts;
  }
};

}  // namespace

FormulaFacts FormulaFacts::of(FormulaId formula) { return visit_formula<FactsOf>(formula); }

unsigned FormulaFacts::read_for(unsigned output_mask) const {
  unsigned read = 0;
  for (int n = 0; n < arity; ++n) read |= has_bit(output_mask, n) ? reads[n] : 0;
  return read;
}

MapOp::MapOp(Declaration declaration, Family family, Settings preset, std::string_view parameter)
    : PublicOp(std::move(declaration)),
      family_(family),
      parser_(*this, preset, parameter),
      out_dtype_(position_of("out_dtype")),
      backward_(make_map_backward(*this)) {}

std::vector<Op*> MapOp::backward_ops() { return {backward_.get()}; }

ScalarType MapOp::usual_dtype(const Call& call) const { return promoted_dtype(call); }

Tensors MapOp::run(const Call& call, const DeviceContext& context) const {
  const MapCall map = parse(call);
  const ScalarType dtype = float_dtype(call, out_dtype_, usual_dtype(call));
  const Order order = result_order(call, map.rank());
  const Shape strides = strides_like(call.tensor(0), map.shape, order);
  Tensors made;
  for (int r = 0; r < results(); ++r) made.push_back(context.result(r, map.shape, strides, dtype));
  if (!context.computes() || made[0].numel() == 0) return made;

  Plan plan;
  plan.formula = map.formula;
  plan.options = map.settings.options;
  PlanBuilder builder(plan, concrete(map.shape), order);
  for (int r = 0; r < results(); ++r) {
    builder.place(slot::kOutput + r, View::to_write(made[r], map.rank()));
  }
  map.place_inputs(context, builder, ~0U);
  shorten_precision(plan);
  builder.coalesce_dimensions();
  context.engine().map(plan, context.stream());
  return made;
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
