// Decides how the row engine makes each gradient of an input that is broadcast to the data.
//
// One with the data's shape is stored. One that spans the columns, such as a weight's or that of a
// scale for each sample, is added up by the kernel. For any other, ATen adds up the stored terms.
#pragma once

#include "ops/rowwise/row_call.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {

class ColumnSums {
 public:
  // Replaces those of `outputs` whose terms must be stored. They are in the formula's order, and
  // any that is no data has dense rows.
  ColumnSums(const DeviceContext& context, const RowCall& call, c10::IntArrayRef shape,
             Tensors& outputs);

  // A bit for each output that the kernel adds up.
  [[nodiscard]] unsigned summed() const { return summed_; }

  // With the dimensions within a group of rows first, as the engines need them.
  [[nodiscard]] Order ordered(Order order) const;

  // The strides of every summed output's partial sums.
  [[nodiscard]] View partials(Precision precision) const;

  // Fills the outputs that were replaced.
  void add_up_terms() const;

 private:
  [[nodiscard]] bool take(const Tensor& output);

  c10::IntArrayRef shape_;
  unsigned summed_ = 0;
  c10::DimVector group_strides_;  // In elements. Empty if all rows are one group.
  std::vector<std::pair<Tensor, Tensor>> results_and_terms_;
};

}  // namespace fusewise::ops
