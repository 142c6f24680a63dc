// Runs the formulas of math/planes/ on tensors: as kernels, or as differentiable ATen ops.
//
//   const PlaneCall planes(context, {samples, channels, positions}, precision, options);
//   planes.store(PlaneFormula::GroupNorm, {x, centre, factor, offset}, y);
#pragma once

#include "tensor/tensor_value.h"

#include "math/planes/plane_table.h"
#include "ops/elementwise/keywords.h"
#include "tensor/device_context.h"

namespace fusewise::ops {

// A tensor that broadcasts to the three dimensions, or a constant in place of an undefined one.
struct PlaneInput {
  PlaneInput(Tensor tensor, double absent = -0.0) : tensor(std::move(tensor)), absent(absent) {}

  Tensor tensor;
  double absent;
};
using PlaneInputs = c10::SmallVector<PlaneInput, 8>;

struct SlicedSums {
  Tensor partials;  // [slices, sums, samples, the dimension that is kept]
  int64_t slice_length;
};

class PlaneCall {
 public:
  PlaneCall(const DeviceContext& context, c10::IntArrayRef shape, Precision precision,
            const PlaneOptions<double>& options);

  void store(PlaneFormula formula, const PlaneInputs& inputs, const Tensor& result) const;

  // Along dimension 1 or 2. `count` takes in a pivot.
  [[nodiscard]] SlicedSums sliced_sums(PlaneFormula formula, const PlaneInputs& inputs, int64_t dim,
                                       int64_t count) const;
  // [sums, samples, the dimension that is kept]
  [[nodiscard]] Tensor sums(PlaneFormula formula, const PlaneInputs& inputs, int64_t dim,
                            int64_t count) const;

  [[nodiscard]] Precision precision() const { return plan_.precision; }
  [[nodiscard]] ScalarType wide() const {
    return precision() == Precision::Double ? at::kDouble : at::kFloat;
  }

 private:
  [[nodiscard]] PlanePlan plan_for(PlaneFormula formula, const PlaneInputs& inputs) const;

  const DeviceContext& context_;
  PlanePlan plan_;
};

// Short if `data` all have one 16-bit dtype, and Double if any of those or the call's is float64.
Precision plane_precision(const Call& call, c10::ArrayRef<Tensor> data);

// The op's `act` and `beta`, checked.
PlaneOptions<double> act_options(const Call& call);

// The terms or the result of a formula, for tensors of the dtype to compute in.
template <class F>
Tensors apply_to_tensors(const PlaneInputs& inputs, const PlaneOptions<double>& options) {
  std::vector<TensorValue> x;
  for (const auto& [tensor, absent] : inputs) {
    x.push_back(tensor.defined() ? TensorValue(tensor) : TensorValue(absent));
  }
  std::array<TensorValue, std::max(F::kSums, 1)> y;
  const math::AnyAct<TensorMath, TensorValue> act{options.act, TensorValue(options.parameter)};
  F::apply(x.data(), act, options, y.data());
  Tensors results;
  for (const TensorValue& value : y) results.push_back(value.tensor(inputs[0].tensor));
  return results;
}

inline Tensor widened(const Tensor& tensor, ScalarType dtype) {
  return tensor.defined() ? tensor.to(dtype) : tensor;
}

}  // namespace fusewise::ops
