// What scaled_act and act_quant share: the prologue that dequantises, adds the bias and applies the
// activation or gate.
#pragma once

#include "ops/elementwise/map_call.h"
#include "tensor/device_context.h"

namespace fusewise::ops {

class QuantOp : public PublicOp {
 public:
  // `own` has the op's own inputs and keywords, which follow the prologue's.
  explicit QuantOp(Declaration own);

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const final;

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

  enum Input : int { kX, kUp, kBias, kDequantScale, kRowScale, kSharedInputs };

  int out_dtype_;  // The first of the op's own keywords.

 private:
  static void check_dequantising(const Call& call);

  MapParser parser_;
  int gated_;
};

constexpr bool is_quantised(ScalarType dtype) {
  return dtype == at::kChar || dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

// An operand of an FP8 product: act_quant's two results as dense matrices, with the least scales.
Tensors fp8_rows(const Tensor& x);

}  // namespace fusewise::ops
