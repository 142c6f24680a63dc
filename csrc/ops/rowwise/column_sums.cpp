#include "ops/rowwise/column_sums.h"

namespace fusewise::ops {

ColumnSums::ColumnSums(const DeviceContext& context, const RowCall& call, c10::IntArrayRef shape,
                       Tensors& outputs)
    : shape_(shape) {
  const RowFormulaInfo formula = RowFormulaInfo::of(call.formula);
  for (int m = 0; m < int(outputs.size()); ++m) {
    const Role role = formula.outputs[m].role;
    if (!outputs[m].defined() || is_data(role)) continue;
    if (role == Role::BroadcastTo && outputs[m].numel() == c10::multiply_integers(shape)) continue;
    if (take(outputs[m])) {
      summed_ |= 1U << m;
      continue;
    }
    const Tensor terms =
        context.empty(c10::fromIntArrayRefUnchecked(shape), compute_dtype(call.inputs));
    results_and_terms_.emplace_back(std::exchange(outputs[m], terms), terms);
  }
}

bool ColumnSums::take(const Tensor& output) {
  if (output.dim() == 0 || output.size(-1) != shape_.back()) return false;
  const int64_t groups = output.numel() / shape_.back();
  if (groups == 1) return true;
  c10::DimVector strides = View::of(output, int64_t(shape_.size())).strides;
  for (int64_t& stride : strides) stride /= output.element_size();
  if (group_strides_.empty() && groups <= kMostRowGroups) group_strides_ = strides;
  return strides == group_strides_;
}

Order ColumnSums::ordered(Order order) const {
  if (!group_strides_.empty()) {
    std::ranges::stable_partition(order, [&](int64_t d) { return group_strides_[d] == 0; });
  }
  return order;
}

View ColumnSums::partials(Precision precision) const {
  View view = View::constant(0, int64_t(shape_.size()));
  if (!group_strides_.empty()) view.strides = group_strides_;
  view.strides.back() = 1;
  for (int64_t& stride : view.strides) stride *= precision == Precision::Double ? 8 : 4;
  return view;
}

void ColumnSums::add_up_terms() const {
  for (const auto& [result, terms] : results_and_terms_) {
    result.copy_(terms.sum_to_size(result.sizes()));
  }
}

}  // namespace fusewise::ops
