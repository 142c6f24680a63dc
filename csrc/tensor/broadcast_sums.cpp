#include "tensor/broadcast_sums.h"

#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

// Points a slot at the same element of the first slice, and each summed dimension at other slices.
void redirect(Plan& plan, int slot, const PartialSums& total, DType partial, uint64_t summed) {
  Operand& operand = plan.operand[slot];
  const auto rescaled = [&, size = size_of(operand.dtype)](int64_t bytes) {
    return bytes / size * size_of(partial);
  };
  int64_t slice_stride = total.count * size_of(partial);
  for (int d = 0; d < plan.rank; ++d) {
    int64_t& stride = plan.dim[d].stride[slot];
    stride = has_bit(summed, d) ? slice_stride : rescaled(stride);
    if (has_bit(summed, d)) slice_stride *= d == plan.sum_dim ? plan.slices : plan.dim[d].size;
  }
  operand = {const_cast<char*>(total.partials) + rescaled(operand.data - total.result.data),
             partial};
}

}  // namespace

void map_with_sums(const DeviceContext& context, Plan& plan, c10::ArrayRef<BroadcastSum> sums) {
  const int any_slot = std::countr_zero(sums[0].slots);
  uint64_t summed = 0;
  for (int d = 0; d < plan.rank; ++d) summed |= uint64_t(plan.dim[d].stride[any_slot] == 0) << d;
  if (summed == 0) {  // A bias beside a single row.
    summed = uint64_t{1} << plan.rank;
    plan.dim[plan.rank++] = {1, {}};
  }

  // A kernel adds along one dimension. The others give further slices.
  const Engine& engine = context.engine();
  engine.choose_slices(plan, summed);
  int64_t slices = plan.slices;
  for (int d = 0; d < plan.rank; ++d) {
    if (has_bit(summed, d) && d != plan.sum_dim) slices *= plan.dim[d].size;
  }
  if (slices == 1 && engine.stores_whole_sums()) return engine.map(plan, context.stream());

  const ScalarType partial = plan.precision == Precision::Double ? at::kDouble : at::kFloat;
  Tensors scratch;
  c10::SmallVector<PartialSums, 3> partial_sums;
  for (const auto& [tensor, slots] : sums) {
    scratch.push_back(context.empty({c10::SymInt(slices * tensor.numel())}, partial));
    partial_sums.push_back({static_cast<const char*>(scratch.back().const_data_ptr()), slices,
                            tensor.numel(), View::of(tensor, tensor.dim()).operand});
    for (int s = slot::kSum; s < slot::kCount; ++s) {
      if (has_bit(slots, s)) redirect(plan, s, partial_sums.back(), engine_dtype(partial), summed);
    }
  }
  engine.map(plan, context.stream());
  engine.reduce_partials({partial_sums.data(), partial_sums.size()}, plan.precision,
                         context.stream());
}

}  // namespace fusewise::ops
