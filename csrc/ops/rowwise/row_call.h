// Runs a formula of math/rowwise/rows.h on tensors: as a kernel, or as differentiable ATen ops.
#pragma once

#include "math/rowwise/row_info.h"
#include "tensor/device_context.h"

namespace fusewise::ops {

// Inputs and outputs are in the formula's order. An undefined input has the value that the formula
// declares for its absence, and an undefined output is not wanted.
struct RowCall {
  RowFormula formula;
  RowOptions<double> options;
  Tensors inputs;
  c10::SymInt width;
  bool interleaved = false;  // Of a rotary formula's pairs.
  Fp8Copy* fp8 = nullptr;

  // An output that is no data must be dense, and so must its rows.
  void run(const DeviceContext& context, c10::IntArrayRef shape, const Order& order,
           Tensors outputs) const;

  // Every output, in float32 or float64. The column sums are not yet added up.
  [[nodiscard]] Tensors decompose() const;

  // 0 unless the formula is rotary.
  [[nodiscard]] c10::SymInt paired_columns() const;
};

// Reads RowOptions from those of their keywords that an op has.
class RowKeywords {
 public:
  explicit RowKeywords(const Op& op);

  // `preset` holds for every keyword that the op lacks.
  [[nodiscard]] RowOptions<double> read(const Call& call, RowOptions<double> preset) const;

 private:
  int eps_;
  int weight_;
  int weight_offset_;
  int round_before_weight_;
  int sigmoid_;
  int act_;
  int normalize_;
  int scale_;
};

}  // namespace fusewise::ops
