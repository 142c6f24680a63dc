// The row ops with inputs whose gradients their backward formula leaves out.
#include "dispatch/backward_op.h"
#include "ops/rowwise/row_op.h"
#include "ops/rowwise/tensor_pairs.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

// A norm of residual + gate x. Holding x and the gate too would overfill the registers of the
// norm's backward, so that gives the sum's gradient, and mul's backward takes it from there.
class GatedAddOp final : public RowOp {
 public:
  GatedAddOp(const RowOpEntry& entry, const Ops& earlier)
      : RowOp(entry, earlier),
        gate_(position_of("gate")),
        mul_backward_(*find_op(earlier, "mul").backward_ops().at(0)) {}

  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override {
    return RowOp::saves(call, output_mask) | 1U << gate_ | InputMask(has_bit(output_mask, gate_));
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    const InputMask factors = (output_mask & 1U) | InputMask(has_bit(output_mask, gate_)) << 1;
    if (!call.tensor(gate_) || factors == 0) {
      return RowOp::gradients(call, results, grads, output_mask);
    }
    Tensors found = RowOp::gradients(call, results, grads, output_mask | 1U);
    const Stack others{call.tensor(0)->expand_symint(found[0].sym_sizes()), call.args[gate_],
                       /*out_dtype=*/c10::IValue()};
    const Tensors of_factors =
        mul_backward_.dispatch(backward_arguments({found[0]}, others, factors));
    found[0] = has_bit(factors, 0) ? of_factors[0] : Tensor();
    found[gate_] = has_bit(factors, 1) ? of_factors[1] : Tensor();
    return found;
  }

 private:
  int gate_;
  const Op& mul_backward_;
};

// cos and sin are rarely trained, so their gradients come from ATen's ops.
class RotaryOp final : public RowOp {
 public:
  RotaryOp(const RowOpEntry& entry, const Ops& earlier)
      : RowOp(entry, earlier),
        interleaved_(position_of("interleaved")),
        norm_(inputs() > kWeight ? &find_op(earlier, "rms_norm") : nullptr) {}

  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override {
    return RowOp::saves(call, output_mask) | InputMask((output_mask & kAngles) != 0) << kX;
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    Tensors found = RowOp::gradients(call, results, grads, output_mask);
    if ((output_mask & kAngles) == 0) return found;
    const c10::SymInt columns = call.tensor(kCos)->sym_size(-1);
    const Tensor x = before_rotation(call).narrow_symint(-1, 0, columns);
    const Tensor grad = grads[0].narrow_symint(-1, 0, columns);
    const TensorPairs pairs(x, columns, call.args[interleaved_].toBool());
    // Autograd sums these to the inputs' shapes, and casts them.
    if (has_bit(output_mask, kCos)) found[kCos] = grad * x;
    if (has_bit(output_mask, kSin)) {
      found[kSin] = grad * pairs.partner(x) * pairs.sign(x.scalar_type());
    }
    return found;
  }

 private:
  enum Input : int { kX, kCos, kSin, kWeight };
  static constexpr InputMask kAngles = 1U << kCos | 1U << kSin;

  [[nodiscard]] Tensor before_rotation(const Call& call) const {
    const ScalarType dtype = compute_dtype(call.inputs());
    if (!norm_) return call.tensor(kX)->to(dtype);
    Stack stack{call.args[kX], call.args[kWeight]};
    stack.insert(stack.end(), call.args.begin() + interleaved_ + 1, call.args.end());
    stack.back() = dtype;
    return norm_->dispatch(std::move(stack))[0];
  }

  int interleaved_;  // The norm's options follow it.
  const Op* norm_;
};

}  // namespace

std::unique_ptr<PublicOp> make_gated_add_op(const RowOpEntry& entry, const Ops& earlier) {
  return std::make_unique<GatedAddOp>(entry, earlier);
}

std::unique_ptr<PublicOp> make_rotary_op(const RowOpEntry& entry, const Ops& earlier) {
  return std::make_unique<RotaryOp>(entry, earlier);
}

}  // namespace fusewise::ops
