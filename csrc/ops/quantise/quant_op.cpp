#include "ops/quantise/quant_op.h"

#include <map>

#include "dispatch/checks.h"
#include "math/table.h"

namespace fusewise::ops {
namespace {

constexpr int kDequantScale = 3;
constexpr int kRowScale = 4;

class NoGradient final : public Op {
 public:
  NoGradient() : Op({"_no_gradient", "Tensor grad, Tensor input, str op"}) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    if (context.computes()) return decompose(call);
    return {context.empty(call.tensor(1)->sym_sizes(), call.tensor(1)->scalar_type())};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    TORCH_CHECK(false, "fusewise.", call.args[2].toStringView(), ": ", kForInference);
  }
};

void check_float_input(const Call& call) {
  for (const int position : {kDequantScale, kRowScale}) {
    if (!call.tensor(position)) continue;
    fail(call, call.op.name_of(position), " is given, but is only for an int32 x, and x is ",
         dtype_name(call.tensor(0)->scalar_type()));
  }
}

void check_int32_input(const Call& call) {
  const Tensor& x = *call.tensor(0);
  if (call.tensor(1)) fail(call, "up is given, but an int32 x must be packed, with gated=True");
  const Tensor* columns = call.tensor(kDequantScale);
  if (!columns) fail(call, "dequant_scale is None, but an int32 x needs one");
  check_dtype(call, kDequantScale, at::kFloat);
  if (columns->dim() > 1 || !is_one(columns->sym_numel())) {
    check_vector(call, kDequantScale, x.sym_size(-1), "column of x");
  }
  if (const Tensor* rows = call.tensor(kRowScale)) {
    check_dtype(call, kRowScale, at::kFloat);
    check_shape(call, "row_scale", *rows, with_last(x.sym_sizes(), 1));
  }
}

}  // namespace

std::shared_ptr<Op> make_no_gradient() { return std::make_shared<NoGradient>(); }

QuantOp::QuantOp(const std::string& name, const std::string& tensors, const std::string& keywords,
                 int results, std::vector<std::string> outs, std::shared_ptr<Op> no_gradient)
    : PublicOp({name,
                c10::str("Tensor x, Tensor? up=None, Tensor? bias=None, Tensor? "
                         "dequant_scale=None, Tensor? row_scale=None, ",
                         tensors,
                         "*, str? act=None, bool gated=False, float beta=1.0, bool "
                         "interleaved=False, bool swap=False, "
                         "float? limit=None, bool limit_after=False, float offset=0.0, ",
                         keywords),
                results, std::move(outs)}),
      out_dtype_(position_of("out_dtype")),
      parser_(*this, activation_settings(int(ActivationRow::identity)), "beta"),
      gated_(position_of("gated")),
      no_gradient_(std::move(no_gradient)) {}

Tensors QuantOp::run(const Call& call) const {
  const DeviceContext context(call);
  const ScalarType given = call.tensor(0)->scalar_type();
  if (given != at::kInt && !is_float(given)) {
    fail(call, "x is ", dtype_name(given),
         ", but must be float32, float16, bfloat16, float64 or int32");
  }
  check_rank(call, 0, 1);
  given == at::kInt ? check_int32_input(call) : check_float_input(call);
  const bool gated = call.args[gated_].toBool() || call.tensor(1);
  MapCall map = parser_.parse(call, gated ? Family::Gated : Family::Unary);
  map.dim = map.rank() - 1;
  return store({context, map, given == at::kInt ? given : map.promoted()});
}

Tensor QuantOp::QuantPrologue::output(ScalarType out_dtype) const {
  return context.result(0, map.shape, strides_like(map.call.tensor(0), map.shape, map.order()),
                        out_dtype);
}

void QuantOp::QuantPrologue::launch(
    QuantPlan& plan, const Tensor& output,
    std::initializer_list<std::pair<int, const Tensor*>> others) const {
  plan.formula = map.formula;
  plan.options = map.settings.options;
  plan.precision = dtype == at::kDouble ? Precision::Double : Precision::Full;
  PlanBuilder builder(plan, concrete(map.shape), map.order(), /*rows=*/true);
  builder.place(slot::kOutput, View::to_write(output, map.rank()));

  // The float32 kernels read no float64, and such a vector never widens the computation.
  // It is converted once, or the halves of an interleaved bias would no longer be neighbours.
  std::map<const Tensor*, Tensor> narrowed;
  const auto readable = [&](const Tensor* tensor) -> const Tensor* {
    if (tensor->scalar_type() != at::kDouble || dtype == at::kDouble) return tensor;
    Tensor& copy = narrowed[tensor];
    if (!copy.defined()) copy = tensor->to(at::kFloat);
    return &copy;
  };
  map.place_inputs(builder, ~0U, readable);
  if (const Tensor* columns = map.call.tensor(kDequantScale)) {
    for (int n = 0; n < map.arity(); ++n) {
      builder.place(slot::kColumnScale + n, map.view(*columns, true, n));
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
}

Tensors QuantOp::gradients(const Call& call, const Tensors&, const Tensors& grads,
                           InputMask output_mask) const {
  const Tensor& grad = *std::ranges::find_if(grads, &Tensor::defined);
  Tensors found(inputs());
  for (int i = 0; i < inputs(); ++i) {
    if (has_bit(output_mask, i)) {
      found[i] = no_gradient_->dispatch({grad, call.args[i], signature().name})[0];
    }
  }
  return found;
}

// The two ops share it, so only one may register it.
Op* QuantOp::backward_op() { return signature().results == 1 ? no_gradient_.get() : nullptr; }

}  // namespace fusewise::ops
