#include "ops/quantise/quant_op.h"

#include <map>

#include "call/checks.h"
#include "math/elementwise/table.h"
#include "tensor/staged_outputs.h"

namespace fusewise::ops {
namespace {

Declaration with_prologue(Declaration own) {
  own.inputs.insert(own.inputs.begin(),
                    {operands::kQuantInput, operands::kUp, optional(operands::kBias),
                     operands::kDequantScale, operands::kRowScale});
  own.options =
      "*, str? act=None, bool gated=False, float beta=1.0, bool interleaved=False, "
      "bool swap=False, float? limit=None, bool limit_after=False, float offset=0.0, " +
      own.options;
  own.differentiable = false;
  own.has_gate = true;
  return own;
}

}  // namespace

QuantOp::QuantOp(Declaration own)
    : PublicOp(with_prologue(std::move(own))),
      out_dtype_(position_of("out_dtype")),
      parser_(*this, activation_settings(int(ActivationRow::identity)), "beta"),
      gated_(position_of("gated")) {}

void QuantOp::check_dequantising(const Call& call) {
  const Tensor& x = *call.tensor(kX);
  if (x.scalar_type() != at::kInt) {
    for (const int position : {kDequantScale, kRowScale}) {
      if (!call.tensor(position)) continue;
      fail(call, call.op.name_of(position), " is given, but is only for an int32 x, and x is ",
           dtype_name(x.scalar_type()));
    }
    return;
  }
  if (call.tensor(kUp)) fail(call, "up is given, but an int32 x must be packed, with gated=True");
  const Tensor* columns = call.tensor(kDequantScale);
  if (!columns) fail(call, "dequant_scale is None, but an int32 x needs one");
  const bool one_for_all = columns->dim() <= 1 && is_one(columns->sym_numel());
  check_roles(call, x.sym_sizes(), 1U << kRowScale | InputMask(!one_for_all) << kDequantScale);
}

Tensors QuantOp::run(const Call& call, const DeviceContext& context) const {
  check_rank(call, kX, 1);
  const bool gated = call.args[gated_].toBool() || call.tensor(kUp);
  MapCall map = parser_.parse(call, gated ? Family::Gated : Family::Unary);
  check_dequantising(call);
  map.dim = map.rank() - 1;
  return store({context, map, promoted_dtype(call)});
}

Tensor QuantOp::QuantPrologue::output(ScalarType out_dtype) const {
  const Order order = data_order(map.call, map.rank());
  return context.result(0, map.shape, strides_like(map.call.tensor(kX), map.shape, order),
                        out_dtype);
}

void QuantOp::QuantPrologue::launch(
    QuantPlan& plan, const Tensor& output,
    std::initializer_list<std::pair<int, const Tensor*>> others) const {
  plan.formula = map.formula;
  plan.options = map.settings.options;
  PlanBuilder builder(plan, concrete(map.shape), data_order(map.call, map.rank()), /*rows=*/true);
  StagedOutputs staged(context);
  builder.place(slot::kOutput, View::to_write(staged.add(output), map.rank()));

  // The float32 kernels read no float64, and such a vector never widens the computation.
  // It is converted once, or the halves of an interleaved bias would no longer be neighbours.
  std::map<const Tensor*, Tensor> narrowed;
  const auto readable = [&](const Tensor* tensor) -> const Tensor* {
    const bool narrows = tensor->scalar_type() == at::kDouble && dtype != at::kDouble;
    if (!narrows && !is_host_scalar(*tensor)) return tensor;
    Tensor& copy = narrowed[tensor];
    if (!copy.defined()) copy = context.on_device(narrows ? tensor->to(at::kFloat) : *tensor);
    return &copy;
  };
  map.place_inputs(context, builder, ~0U, readable);
  if (const Tensor* columns = map.call.tensor(kDequantScale)) {
    for (int n = 0; n < map.arity(); ++n) {
      builder.place(slot::kColumnScale + n, map.view(*readable(columns), true, n));
    }
  }
  if (const Tensor* rows = map.call.tensor(kRowScale)) {
    builder.place(slot::kRowScale, View::of(*rows, map.rank()));
  }
  for (const auto& [place, tensor] : others) {
    if (tensor) {
      builder.place(place, View::of(*readable(tensor), std::max(map.rank(), tensor->dim())));
    }
  }
  builder.coalesce_dimensions();
  context.engine().quantise(plan, context.stream());
  staged.write_back();
}

}  // namespace fusewise::ops
