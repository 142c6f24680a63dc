// What scaled_act and act_quant share: the prologue that dequantises, adds the bias and applies the
// activation or gate, and the refusal to differentiate.
#pragma once

#include "ops/elementwise/map_call.h"
#include "tensor/device_context.h"

namespace fusewise::ops {

class QuantOp : public PublicOp {
 public:
  // `tensors` follow the five that both ops have, and `keywords` follow the gate's.
  QuantOp(const std::string& name, const std::string& tensors, const std::string& keywords,
          int results, std::vector<std::string> outs, std::shared_ptr<Op> no_gradient);

  [[nodiscard]] Tensors run(const Call& call) const final;
  [[nodiscard]] InputMask saves(const Call&, InputMask) const final { return 0; }
  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const final;
  [[nodiscard]] Op* backward_op() final;

 protected:
  // A call whose prologue has been checked. The subclass adds the stage that stores its result.
  struct QuantPrologue {
    const DeviceContext& context;
    const MapCall& map;
    ScalarType dtype;  // Of x and up.

    // The first result.
    [[nodiscard]] Tensor output(ScalarType out_dtype) const;

    // Completes the plan and runs it. `others` are the store stage's operands, by slot.
    void launch(QuantPlan& plan, const Tensor& output,
                std::initializer_list<std::pair<int, const Tensor*>> others) const;
  };

  // Checks the rest, makes the results, and computes them.
  [[nodiscard]] virtual Tensors store(const QuantPrologue& prologue) const = 0;

  static constexpr int kSharedInputs = 5;
  int out_dtype_;  // The first of the op's own keywords.

 private:
  MapParser parser_;
  int gated_;
  std::shared_ptr<Op> no_gradient_;
};

// The op that backward calls. It raises only when it runs, so that a forward pass can be compiled.
std::shared_ptr<Op> make_no_gradient();

constexpr bool is_quantised(ScalarType dtype) {
  return dtype == at::kChar || dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

}  // namespace fusewise::ops
