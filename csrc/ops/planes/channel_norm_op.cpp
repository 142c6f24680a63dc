// channel_rms_norm.
#include "ops/planes/image.h"

#include "dispatch/backward_op.h"

namespace fusewise::ops {
namespace {

std::string channel_options() {
  return c10::str("*, float eps=1e-06, float min_norm=0.0, ", kImageOptions);
}

class ChannelCall : public ImageCall {
 public:
  explicit ChannelCall(const Call& call) : ImageCall(call) {
    const double min_norm = non_negative(call, call.op.position_of("min_norm"));
    options.least_squares = min_norm * min_norm;
  }

  [[nodiscard]] PlaneOptions<double> sized_options() const {
    PlaneOptions<double> sized = options;
    sized.per_channel = 1 / double(shape[1].guard_int(__FILE__, __LINE__));
    return sized;
  }

  // Those of math::ChannelNorm.
  [[nodiscard]] PlaneInputs inputs_for(const PlaneCall& planes) const {
    const Tensor plane = plane_of(x);
    const Tensor squares = planes.sums(PlaneFormula::ChannelSquares, {plane}, 1, 1);
    return {
        plane, squares[0].unsqueeze(1), {column_of(input("weight")), 1}, column_of(input("bias"))};
  }

  [[nodiscard]] PlaneInputs differentiable_inputs() const {
    const Tensor plane = plane_of(x).to(wide());
    return {plane,
            plane.square().sum(1, /*keepdim=*/true),
            {widened(column_of(input("weight")), wide()), 1},
            widened(column_of(input("bias")), wide())};
  }
};

class ChannelNormBackward final : public Op {
 public:
  explicit ChannelNormBackward(const Declaration& forward)
      : Op(backward_declaration(forward,
                                {gradient_of(0), operands::kX, kChannelWeight, kChannelBias},
                                channel_options(), forward.inputs)) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const ChannelCall norm(call);
    const Tensor& grad = any_gradient(call);
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      const Tensor* input = wanted_input(call, r);
      if (!input) continue;
      gradients[r] = r == 0 ? norm.empty_image(context)
                            : context.empty(input->sym_sizes(), input->scalar_type());
      if (context.computes() && !norm.has_work(context)) gradients[r].zero_();
    }
    if (!norm.has_work(context)) return gradients;

    const PlaneCall planes(context, concrete(norm.shape), plane_precision(call, {norm.x, grad}),
                           norm.sized_options());
    PlaneInputs inputs = norm.inputs_for(planes);
    inputs.push_back(norm.plane_of(grad));
    if (gradients[1].defined() || gradients[2].defined()) {
      const Tensor totals = planes.sums(PlaneFormula::ChannelNormSums, inputs, 2, 2).sum(1);
      for (int r = 1; r < results(); ++r) {
        if (gradients[r].defined()) gradients[r].copy_(totals[r - 1]);
      }
    }
    if (gradients[0].defined()) {
      inputs.push_back(planes.sums(PlaneFormula::ChannelNormSums, inputs, 1, 3)[2].unsqueeze(1));
      planes.store(PlaneFormula::ChannelNormBackward, inputs, norm.plane_of(gradients[0]));
    }
    return gradients;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const ChannelCall norm(call);
    PlaneInputs inputs = norm.differentiable_inputs();
    inputs.push_back(norm.plane_of(any_gradient(call)).to(norm.wide()));
    const Tensors terms = apply_to_tensors<math::ChannelNormSums>(inputs, norm.sized_options());
    inputs.push_back(terms[2].sum(1, /*keepdim=*/true));
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      const Tensor* input = wanted_input(call, r);
      if (!input) continue;
      const Tensor total =
          r == 0 ? apply_to_tensors<math::ChannelNormBackward>(inputs, norm.sized_options())[0]
                 : terms[r - 1].sum(c10::IntArrayRef{0, 2});
      gradients[r] = total.reshape_as(*input).to(input->scalar_type());
    }
    return gradients;
  }
};

class ChannelNorm final : public PublicOp {
 public:
  ChannelNorm()
      : PublicOp({.name = "channel_rms_norm",
                  .inputs = {operands::kX, kChannelWeight, kChannelBias},
                  .options = channel_options() + kImageResultOptions,
                  .results = {kOut},
                  .reduction = kWithinSamples}),
        backward_(declaration()) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const ChannelCall norm(call);
    Tensor y = norm.empty_image(context);
    if (!norm.has_work(context)) return {y};
    const PlaneCall planes(context, concrete(norm.shape), plane_precision(call, {norm.x, y}),
                           norm.sized_options());
    planes.store(PlaneFormula::ChannelNorm, norm.inputs_for(planes), norm.plane_of(y));
    return {y};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const ChannelCall norm(call);
    const Tensor y =
        apply_to_tensors<math::ChannelNorm>(norm.differentiable_inputs(), norm.sized_options())[0];
    return {y.reshape_as(norm.x).to(norm.dtype())};
  }

  [[nodiscard]] InputMask saves(const Call&, InputMask) const override { return 0b111; }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors&, const Tensors& grads,
                                  InputMask output_mask) const override {
    const Args others = call.args.slice(0, position_of("channels_last"));
    return only_wanted(backward_.dispatch(backward_arguments(grads, others, output_mask)),
                       output_mask);
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  ChannelNormBackward backward_;
};

}  // namespace

void add_channel_norm_op(Ops& ops) { ops.push_back(std::make_unique<ChannelNorm>()); }

}  // namespace fusewise::ops
