#include "tensor/broadcast_sums.h"

#include "tensor/partial_sums.h"

namespace fusewise::ops {
namespace {

// Moves a slot from an element of `result` to the same element of the first slice of `partials`,
// and lets each summed dimension lead to other slices.
void redirect(Plan& plan, int slot, const Tensor& result, Operand partials, uint64_t summed) {
  Operand& operand = plan.operand[slot];
  const auto rescaled = [&, size = size_of(operand.dtype)](int64_t bytes) {
    return bytes / size * size_of(partials.dtype);
  };
  int64_t slice_stride = result.numel() * size_of(partials.dtype);
  for (int d = 0; d < plan.rank; ++d) {
    int64_t& stride = plan.dim[d].stride[slot];
    stride = has_bit(summed, d) ? slice_stride : rescaled(stride);
    if (has_bit(summed, d)) slice_stride *= d == plan.sum_dim ? plan.slices : plan.dim[d].size;
  }
  partials.data += rescaled(operand.data - static_cast<const char*>(result.const_data_ptr()));
  operand = partials;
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

  PartialSumBuffers buffers(context, plan.precision);
  for (const auto& [tensor, slots] : sums) {
    const Operand partials = buffers.add(tensor, slices);
    for (int s = slot::kSum; s < slot::kCount; ++s) {
      if (has_bit(slots, s)) redirect(plan, s, tensor, partials, summed);
    }
  }
  engine.map(plan, context.stream());
  buffers.reduce();
}

}  // namespace fusewise::ops
