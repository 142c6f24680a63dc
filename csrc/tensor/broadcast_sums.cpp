#include "tensor/broadcast_sums.h"

#include "tensor/partial_sums.h"
#include "tensor/plan_builder.h"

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

// Stores every term of the sums, and has ATen add them up.
void map_then_sum(const DeviceContext& context, Plan& plan, c10::ArrayRef<BroadcastSum> sums,
                  uint64_t summed) {
  // As ATen counts them, outermost first.
  c10::DimVector sizes;
  c10::DimVector summed_dims;
  for (int d = plan.rank - 1; d >= 0; --d) {
    if (has_bit(summed, d)) summed_dims.push_back(int64_t(sizes.size()));
    sizes.push_back(plan.dim[d].size);
  }
  const ScalarType dtype = plan.precision == Precision::Double ? at::kDouble : at::kFloat;
  c10::SmallVector<std::pair<Tensor, Tensor>, kMostSums> results_and_terms;
  for (const auto& [tensor, slots] : sums) {
    for (int s = slot::kSum; s < slot::kCount; ++s) {
      if (!has_bit(slots, s)) continue;
      const Tensor terms = context.empty(c10::fromIntArrayRefUnchecked(sizes), dtype);
      const int64_t size = tensor.element_size();
      c10::DimVector kept = sizes;
      c10::DimVector strides(plan.rank);
      for (int d = 0, outer = plan.rank - 1; d < plan.rank; ++d, --outer) {
        if (has_bit(summed, d)) kept[outer] = 1;
        strides[outer] = plan.dim[d].stride[s] / size;
        plan.dim[d].stride[s] = terms.stride(outer) * terms.element_size();
      }
      const int64_t offset =
          plan.operand[s].data - static_cast<const char*>(tensor.const_data_ptr());
      results_and_terms.emplace_back(tensor.as_strided(kept, strides, offset / size), terms);
      plan.operand[s] = View::of(terms, plan.rank).operand;
    }
  }
  context.engine().map(plan, context.stream());
  for (const auto& [result, terms] : results_and_terms) {
    result.copy_(summed == 0 ? terms : terms.sum(summed_dims, /*keepdim=*/true));
  }
}

}  // namespace

void map_with_sums(const DeviceContext& context, Plan& plan, c10::ArrayRef<BroadcastSum> sums) {
  const int any_slot = std::countr_zero(sums[0].slots);
  uint64_t summed = 0;
  for (int d = 0; d < plan.rank; ++d) summed |= uint64_t(plan.dim[d].stride[any_slot] == 0) << d;
  const Engine& engine = context.engine();
  if (!engine.sums_in_kernel(plan)) return map_then_sum(context, plan, sums, summed);
  if (summed == 0) {  // A bias beside a single row.
    summed = uint64_t{1} << plan.rank;
    plan.dim[plan.rank++] = {1, {}};
  }

  // A kernel adds along one dimension. The others give further slices.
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
