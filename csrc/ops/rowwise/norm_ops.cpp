// rms_norm and add_rms_norm. Both differentiate as a norm of h.
#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "ops/rowwise/row_call.h"

namespace fusewise::ops {
namespace {

constexpr const char* kNormOptions =
    "float eps=1e-06, float weight_offset=0.0, bool round_before_weight=False";

// From the arguments that begin at `first`.
RowOptions<double> norm_options(const Call& call, int first, const Tensor* weight,
                                ScalarType dtype) {
  const RowOptions<double> options{.eps = non_negative(call, first),
                                   .weight_offset = call.args[first + 1].toDouble(),
                                   .dtype = engine_dtype(dtype),
                                   .rounds_before_weight = call.args[first + 2].toBool()};
  if (!weight && options.weight_offset != 0) {
    fail(call, "weight_offset is ", options.weight_offset, ", but has no effect without a weight");
  }
  return options;
}

// (grad_y, grad_h, h, weight, options, wanted) -> the gradients of h and of the weight.
class NormBackward final : public Op {
 public:
  NormBackward()
      : Op(backward_signature({"rms_norm", ""}, 2,
                              c10::str("Tensor x, Tensor? weight, ", kNormOptions), 2)) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    const RowCall row = parse(call);
    const Tensor& h = *call.tensor(kH);
    const Order order = memory_order(&h, h.dim());
    const Tensor* weight = call.tensor(kWeight);
    Tensors found(2);
    if (wants(call, 0)) {
      found[0] =
          context.empty(h.sym_sizes(), strides_like(&h, h.sym_sizes(), order), h.scalar_type());
    }
    if (wants(call, 1) && weight) {
      found[1] = context.empty(weight->sym_sizes(), weight->scalar_type());
    }
    if (context.computes()) row.run(context, h.sizes(), order, {found[0]}, found[1]);
    return context.fill_unwanted(std::move(found));
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensors wide = parse(call).decompose();
    const Tensor* weight = call.tensor(kWeight);
    Tensors found(2);
    if (wants(call, 0)) found[0] = wide[0].to(call.tensor(kH)->scalar_type());
    if (wants(call, 1) && weight) {
      found[1] = wide[1].sum_to_size_symint(weight->sym_sizes()).to(weight->scalar_type());
    }
    return fill_unwanted(std::move(found), wide[0]);
  }

 private:
  static constexpr int kH = 2;
  static constexpr int kWeight = 3;

  static bool wants(const Call& call, int result) {
    return has_bit(call.args.back().toInt(), result);
  }

  static RowCall parse(const Call& call) {
    const Tensor& h = *float_input(call, kH);
    check_rank(call, kH, 1);
    check_gradients(call, 2, h.sym_sizes());
    const Tensor* weight = float_input(call, kWeight);
    check_vector(call, kWeight, h.sym_size(-1), "column of x");
    return {RowFormula::RmsNormBackward,
            norm_options(call, kWeight + 1, weight, h.scalar_type()),
            {h, call.tensor_or_undefined(0), call.tensor_or_undefined(1),
             call.tensor_or_undefined(kWeight)},
            3};
  }
};

class Norm final : public PublicOp {
 public:
  Norm(Signature signature, std::shared_ptr<Op> backward)
      : PublicOp(std::move(signature)),
        adds_(this->signature().results == 2),
        weight_(position_of("weight")),
        addends_(((1U << inputs()) - 1) & ~(1U << weight_)),
        backward_(std::move(backward)) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    const auto [row, shape, dtypes] = parse(call);
    const auto rank = int64_t(shape.size());
    const Order order = memory_order(
        {call.outs.empty() ? call.tensor(0) : &call.outs[0].toTensor(), call.tensor(1)}, rank);
    const Shape strides = strides_like(call.tensor(0), shape, order);
    Tensors results;
    for (int r = 0; r < signature().results; ++r) {
      results.push_back(context.result(r, shape, strides, dtypes[r]));
    }
    if (context.computes()) row.run(context, concrete(shape), order, results);
    return results;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Parsed parsed = parse(call);
    Tensors results = parsed.row.decompose();
    for (size_t r = 0; r < results.size(); ++r) results[r] = results[r].to(parsed.dtypes[r]);
    return results;
  }

  [[nodiscard]] InputMask saves(const Call&, InputMask) const override {
    return 1U << weight_ | (adds_ ? 1U << (inputs() + 1) : 1U);
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    const Tensor grad_h = adds_ ? grads[1] : Tensor();
    Tensors computed{grad_h, Tensor()};
    if (grads[0].defined()) {
      const Args options = call.args.slice(inputs(), 3);
      computed = backward_->dispatch(
          {grads[0], boxed(grad_h), adds_ ? results[1] : *call.tensor(0), call.args[weight_],
           options[0], options[1], options[2],
           int64_t((output_mask & addends_) != 0) | int64_t(has_bit(output_mask, weight_)) << 1});
    }
    Tensors found(inputs());
    for (int i = 0; i < inputs(); ++i) {
      // Autograd sums a gradient to a broadcast addend's shape, and casts it.
      if (has_bit(output_mask, i)) found[i] = computed[i == weight_ ? 1 : 0];
    }
    return found;
  }

  [[nodiscard]] Op* backward_op() override { return adds_ ? nullptr : backward_.get(); }

 private:
  struct Parsed {
    RowCall row;
    Shape shape;
    std::array<ScalarType, 2> dtypes;  // Of y and h.
  };

  [[nodiscard]] Parsed parse(const Call& call) const {
    const ScalarType dtype = promoted_dtype(call, addends_);
    check_rank(call, 0, 1);
    Shape shape = broadcast_shape(call, addends_);
    const Tensor* weight = float_input(call, weight_);
    check_vector(call, weight_, shape.back(), "column of x");
    Tensors addends;
    for (int i = 0; i < inputs(); ++i) {
      if (i != weight_ && call.tensor(i)) addends.push_back(*call.tensor(i));
    }
    constexpr RowFormula kByResiduals[] = {RowFormula::RmsNorm, RowFormula::AddRmsNorm,
                                           RowFormula::AddTwoRmsNorm};
    const int count = int(addends.size());
    RowCall row{kByResiduals[count - 1], norm_options(call, inputs(), weight, dtype),
                std::move(addends), count};
    row.inputs.push_back(call.tensor_or_undefined(weight_));
    return {std::move(row), std::move(shape), {float_dtype(call, arguments() - 1, dtype), dtype}};
  }

  bool adds_;
  int weight_;
  InputMask addends_;
  std::shared_ptr<Op> backward_;
};

}  // namespace

void add_norm_ops(Ops& ops) {
  const auto backward = std::make_shared<NormBackward>();
  const std::string keywords = c10::str(", *, ", kNormOptions, ", ScalarType? out_dtype=None");
  const std::string addends =
      "Tensor x, Tensor residual, Tensor? weight=None, Tensor? residual2=None";
  ops.push_back(std::make_unique<Norm>(
      Signature{"rms_norm", "Tensor x, Tensor? weight=None" + keywords, 1, {"out"}}, backward));
  ops.push_back(std::make_unique<Norm>(
      Signature{"add_rms_norm", addends + keywords, 2, {"out", "residual_out"}}, backward));
}

}  // namespace fusewise::ops
