// The two store stages: with the caller's scale, and with scales found on the way.
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>

#include "call/checks.h"
#include "cuda/tuning.h"
#include "ops/quantise/quant_op.h"

namespace fusewise::ops {
namespace {

class ScaledAct final : public QuantOp {
 public:
  ScaledAct()
      : QuantOp({.name = "scaled_act",
                 .inputs = {operands::kShift, operands::kSmooth, operands::kGivenScale},
                 .options = "ScalarType? out_dtype=None, str rounding=\"even\", int? qmin=None, "
                            "int? qmax=None",
                 .results = {operands::kQuantised},
                 .reduction = kNoReduction,
                 .has_out = true}) {}

 private:
  static constexpr int kShift = kSharedInputs;
  static constexpr int kSmooth = kSharedInputs + 1;
  static constexpr int kScale = kSharedInputs + 2;

  [[nodiscard]] Tensors store(const QuantPrologue& prologue) const override {
    const Call& call = prologue.map.call;
    const ScalarType dtype = checked_dtype(call, prologue.dtype);
    check_scale(call, dtype);
    check_roles(call, prologue.map.shape, ~0U << kSharedInputs, {.noun = "column of the result"});
    QuantPlan plan;
    plan.quant_options = checked_rounding(call, dtype);
    const Tensor output = prologue.output(dtype);
    if (prologue.context.computes() && output.numel() > 0) {
      prologue.launch(plan, output,
                      {{slot::kShift, call.tensor(kShift)},
                       {slot::kSmooth, call.tensor(kSmooth)},
                       {slot::kScale, call.tensor(kScale)}});
    }
    return {output};
  }

  [[nodiscard]] ScalarType checked_dtype(const Call& call, ScalarType usual) const {
    const ScalarType dtype = call.option(out_dtype_, usual);
    if (call.args[out_dtype_].isNone() && usual == at::kInt) {
      fail(call, "out_dtype is None, but an int32 x needs one named");
    }
    if (is_quantised(dtype) ||
        (is_float(dtype) && (dtype != at::kDouble || usual == at::kDouble))) {
      return dtype;
    }
    fail(call, "out_dtype is ", dtype_name(dtype),
         ", but must be float32, float16, bfloat16, int8, float8_e4m3fn or float8_e5m2, or float64 "
         "for a float64 x");
  }

  static void check_scale(const Call& call, ScalarType dtype) {
    const Tensor* scale = call.tensor(kScale);
    if (!is_quantised(dtype)) {
      if (scale) {
        fail(call, "scale is given, but has no effect with out_dtype ", dtype_name(dtype),
             "; it is for int8 and float8");
      }
      return;
    }
    if (!scale) fail(call, "scale is None, but out_dtype ", dtype_name(dtype), " needs one");
  }

  [[nodiscard]] QuantOptions checked_rounding(const Call& call, ScalarType dtype) const {
    const int rounding = out_dtype_ + 1;
    const bool away = choice(call, rounding, {"even", "away"}) == 1;
    int64_t bounds[2] = {-127, 127};
    for (int position = rounding; position < arguments(); ++position) {
      if (position == rounding ? !away : call.args[position].isNone()) continue;
      if (dtype != at::kChar) {
        fail(call, name_of(position), " is ",
             position == rounding ? "'away'" : c10::str(call.args[position]),
             ", but has no effect with out_dtype ", dtype_name(dtype), "; it is for int8");
      }
      if (position == rounding) continue;
      const int64_t bound = bounds[position - rounding - 1] = call.args[position].toInt();
      if (bound < -128 || bound > 127) {
        fail(call, name_of(position), " is ", bound, ", but must be from -128 to 127");
      }
    }
    if (bounds[0] > bounds[1]) {
      fail(call, "qmin is ", bounds[0], ", but must not be above qmax, which is ", bounds[1]);
    }
    return {.qmin = float(bounds[0]), .qmax = float(bounds[1]), .rounds_away = away};
  }
};

constexpr int kLargestGroup = 128;

// One block for each row would leave most of a GPU idle.
bool has_few_long_rows(const Tensor& q, const DeviceContext& context) {
  const int64_t width = q.size(-1);
  return !context.is_cpu() && width > cuda::tuning::kLongestQuantRow &&
         q.numel() / width < cuda::tuning::kFewQuantRows;
}

class ActQuant final : public QuantOp {
 public:
  // AOTInductor stores a default dtype as an integer, and then cannot load it. So compiled graphs
  // hold `typed`, an overload whose out_dtype has no default.
  explicit ActQuant(const Op* typed)
      : QuantOp({.name = "act_quant",
                 .inputs = {},
                 .options = c10::str("ScalarType out_dtype",
                                     typed ? c10::str("=", int(at::kFloat8_e4m3fn)) : "",
                                     ", int? group_size=None, float min_amax=1e-10, "
                                     "bool pow2_scale=False, str scale_layout=\"row\""),
                 .results = {operands::kQuantised, operands::kFoundScale},
                 .reduction = kAlongRows,
                 .overload = typed ? "" : "typed"}),
        typed_(typed) {}

  [[nodiscard]] const Op* compiled_as() const override { return typed_; }

 private:
  [[nodiscard]] Tensors store(const QuantPrologue& prologue) const override {
    const Call& call = prologue.map.call;
    const ScalarType dtype = call.args[out_dtype_].toScalarType();
    if (!is_quantised(dtype)) {
      fail(call, "out_dtype is ", dtype_name(dtype),
           ", but must be float8_e4m3fn, float8_e5m2 or int8");
    }
    QuantPlan plan;
    read_options(call, plan);
    const c10::SymInt& width = prologue.map.shape.back();
    const Shape shape = with_last(
        prologue.map.shape,
        plan.scaling == Scaling::ByRow ? 1 : (width + (plan.group_size - 1)) / plan.group_size);
    const Tensor scale = prologue.context.empty(shape, scale_strides(call, shape), at::kFloat);
    const Tensor q = prologue.output(dtype);
    if (!prologue.context.computes()) return {q, scale};
    if (q.numel() > 0 && plan.scaling == Scaling::ByRow && has_few_long_rows(q, prologue.context)) {
      store_long_rows(prologue, plan, q, scale);
    } else if (q.numel() > 0) {
      prologue.launch(plan, q, {{slot::kScale, &scale}});
    } else {  // Rows without columns have the scale of zeros.
      const float least = plan.quant_options.min_amax / largest_of(engine_dtype(dtype));
      scale.fill_(plan.quant_options.pow2_scale ? std::exp2(std::ceil(std::log2(double(least))))
                                                : least);
    }
    return {q, scale};
  }

  // A row's scale is the largest of its groups' scales, and every SM can help to find those.
  static void store_long_rows(const QuantPrologue& prologue, QuantPlan plan, const Tensor& q,
                              const Tensor& scale) {
    plan.scaling = Scaling::ByGroup;
    plan.group_size = kLargestGroup;
    const Shape groups = with_last(q.sym_sizes(), ceil_div(q.size(-1), kLargestGroup));
    const Tensor group_scales = prologue.context.empty(groups, at::kFloat);
    prologue.launch(plan, q, {{slot::kScale, &group_scales}});
    scale.copy_(group_scales.amax(-1, /*keepdim=*/true));
    plan.scaling = Scaling::Given;
    prologue.launch(plan, q, {{slot::kScale, &scale}});
  }

  void read_options(const Call& call, QuantPlan& plan) const {
    const c10::IValue& group = call.args[out_dtype_ + 1];
    plan.scaling = group.isNone() ? Scaling::ByRow : Scaling::ByGroup;
    if (!group.isNone()) {
      const int64_t size = group.toInt();
      if (size != 32 && size != 64 && size != kLargestGroup) {
        fail(call, "group_size is ", size, ", but must be 32, 64, 128 or None");
      }
      plan.group_size = int(size);
    }
    const double min_amax = call.args[out_dtype_ + 2].toDouble();
    plan.quant_options = {.min_amax = float(min_amax),
                          .pow2_scale = call.args[out_dtype_ + 3].toBool()};
    if (!(min_amax >= kLeastAmax && std::isfinite(plan.quant_options.min_amax))) {
      fail(call, "min_amax is ", min_amax,
           ", but must be positive and finite in float32, and at least ", kLeastAmax);
    }
  }

  [[nodiscard]] Shape scale_strides(const Call& call, const Shape& shape) const {
    const int position = out_dtype_ + 4;
    const int layout = choice(call, position, {"row", "column", "column_aligned"});
    if (layout == 0) return dense_strides(shape, row_major(int64_t(shape.size())));
    if (shape.size() != 2) {
      fail(call, "scale_layout is '", call.args[position].toStringView(),
           "', but that needs a 2-D x, and x has shape ", call.tensor(0)->sym_sizes());
    }
    return {1, layout == 1 ? shape[0] : (shape[0] + 3) / 4 * 4};
  }

  const Op* typed_;
};

}  // namespace

Tensors fp8_rows(const Tensor& x) {
  static const auto kOp =
      c10::Dispatcher::singleton().findSchemaOrThrow("fusewise::act_quant", "typed");
  static const Stack kArguments = [] {
    Stack all{Tensor()};
    kOp.schema().checkAndNormalizeInputs(
        all, {{"out_dtype", at::kFloat8_e4m3fn}, {"min_amax", kLeastAmax}});
    return all;
  }();
  Stack stack = kArguments;
  stack[0] = x.sym_stride(-1) == 1 ? x : x.contiguous();
  kOp.callBoxed(stack);
  const auto as_matrix = [](const Tensor& t) {
    return t.dim() == 2 ? t.contiguous() : t.contiguous().view_symint({-1, t.sym_size(-1)});
  };
  return {as_matrix(stack[0].toTensor()), as_matrix(stack[1].toTensor())};
}

void add_quant_ops(Ops& ops) {
  ops.push_back(std::make_unique<ScaledAct>());
  auto typed = std::make_unique<ActQuant>(nullptr);
  ops.push_back(std::make_unique<ActQuant>(typed.get()));
  ops.push_back(std::move(typed));
}

}  // namespace fusewise::ops
