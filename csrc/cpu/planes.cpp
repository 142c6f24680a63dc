// The host side of the CPU's plane engine, and the step between GroupNorm's passes.
#include "cpu/blocks.h"
#include "cpu/simd/isa.h"
#include "engine/group_steps.h"

namespace fusewise::cpu {
namespace {

PlanePlan oriented(const PlanePlan& plan) {
  return plan.led_by(plan.dense_dim(plan.sum_dim >= 0 ? slot::kInput : slot::kPlaneOutput));
}

bool has_transposed_data(const PlanePlan& plan) {
  for (int s = 0; s < slot::kSum; ++s) {
    if (plan.dense_dim(s) == 1 && plan.dim[0].stride[s] != 0) return true;
  }
  return false;
}

Blocks::Shape block_shape(const PlanePlan& plan) {
  if (plan.sum_dim == 1 || has_transposed_data(plan)) {
    return {tuning::kPlaneColumns, tuning::kPlaneRows};
  }
  const int64_t columns = std::min(plan.dim[0].size, tuning::kLongPlaneRow);
  return {columns, tuning::kPlaneColumns * tuning::kPlaneRows / columns};
}

struct OneThread {
  static constexpr int first = 0;
  static constexpr int step = 1;

  static double sum(double x) { return x; }
  static double load(const char* from, DType dtype) { return baseline::load_double(from, dtype); }
};

}  // namespace

int64_t plane_slice_of(const PlanePlan& given) {
  const PlanePlan plan = oriented(given);
  return plan.sum_dim == 0 ? block_shape(plan).columns : block_shape(plan).rows;
}

void run_planes(const PlanePlan& given) {
  const PlanePlan plan = oriented(given);
  const auto kernel = kernels_for(plan.precision).plane;
  const bool transposed = has_transposed_data(plan);
  Blocks(plan, block_shape(plan)).for_each([&](const Block& block, int64_t) {
    if (!transposed) return kernel(block, plan);
    // Only inputs can be transposed, but the strides of sums may look so.
    Block inputs = block;
    std::fill(inputs.operand + slot::kSum, std::end(inputs.operand), BlockOperand{});
    const DenseCopies copies(inputs, /*written=*/0);
    Block dense = copies.block();
    std::copy(block.operand + slot::kSum, std::end(block.operand), dense.operand + slot::kSum);
    kernel(dense, plan);
  });
}

void run_groups(const GroupPlan& plan) {
  const int64_t parts = plan.channels / plan.groups * plan.slices;
  parallel_for(plan.samples * plan.groups, ceil_div(tuning::kThreadGroupParts, parts),
               [&](int64_t begin, int64_t end) {
                 for (int64_t index = begin; index < end; ++index) {
                   if (plan.precision == Precision::Double) {
                     GroupSteps<double, OneThread>(plan, index, {}).run();
                   } else {
                     GroupSteps<float, OneThread>(plan, index, {}).run();
                   }
                 }
               });
}

}  // namespace fusewise::cpu
