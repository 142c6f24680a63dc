// The host side of the CPU engine: the shape of the blocks, and the second pass of sums.
#include "cpu/engine.h"

#include <algorithm>
#include <bit>

#include "cpu/blocks.h"
#include "cpu/paired_rows.h"
#include "cpu/simd/isa.h"

namespace fusewise::cpu {
namespace {

bool is_narrow(const Plan& plan) {
  const int64_t width = plan.dim[0].size;
  return plan.rank > 1 && width < tuning::kNarrowMapRow && width % tuning::kWidestVector != 0;
}

Blocks::Shape map_shape(const Plan& plan) {
  const bool sums = plan.sum_dim >= 0;
  const int64_t columns =
      std::min(plan.dim[0].size, sums ? tuning::kSumColumns : tuning::kBlockElements);
  if (plan.sum_dim > 0) return {columns, tuning::kSumRows, plan.sum_dim};
  return {columns, tuning::kBlockElements / columns, 1, !sums};
}

Blocks::Shape row_shape(const Plan& plan, bool sums) {
  return sums ? Blocks::Shape{plan.dim[0].size, tuning::kSumRows} : Blocks::whole_rows(plan);
}

template <class Partial>
void add_slices(const PartialSums& total) {
  constexpr int64_t kColumns = tuning::kReducePartialsColumns;
  const auto* partials = reinterpret_cast<const Partial*>(total.partials);
  const int64_t grain = ceil_div(tuning::kThreadElements, kColumns * total.slices);
  parallel_for(ceil_div(total.count, kColumns), grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kColumns; first < std::min(end * kColumns, total.count);
         first += kColumns) {
      const int64_t count = std::min(kColumns, total.count - first);
      double sums[kColumns] = {};
      for (int64_t s = 0; s < total.slices; ++s) {
        for (int64_t k = 0; k < count; ++k) sums[k] += partials[s * total.count + first + k];
      }
      baseline::store_doubles(total.result, first, sums, count);
    }
  });
}

class CpuEngine final : public Engine {
 public:
  void map(const Plan& plan, Stream) const override {
    if (plan.sum_dim < 0 && is_narrow(plan)) return run_narrow_map(plan);
    const MapKernel kernel =
        kernels_for(plan.precision).map(plan.formula, plan.direction, plan.precision);
    const Blocks blocks(plan, map_shape(plan), pairing_of(plan));
    blocks.for_each([&](const Block& block, int64_t) { kernel(block); });
  }

  [[nodiscard]] bool sums_in_kernel(const Plan& plan) const override {
    return !is_narrow(plan) || plan.dim[0].size >= tuning::kShortestSummedRow;
  }

  void choose_slices(Plan& plan, uint64_t candidates) const override {
    plan.sum_dim = pick_sum_dim(plan, candidates, /*enough=*/0);
    plan.slices = ceil_div(plan.dim[plan.sum_dim].size,
                           plan.sum_dim == 0 ? tuning::kSumColumns : tuning::kSumRows);
  }

  [[nodiscard]] bool stores_whole_sums() const override { return false; }

  void reduce_partials(std::span<const PartialSums> partial_sums, Precision precision,
                       Stream) const override {
    for (const PartialSums& total : partial_sums) {
      precision == Precision::Double ? add_slices<double>(total) : add_slices<float>(total);
    }
  }

  [[nodiscard]] int64_t row_slices(const RowPlan& plan) const override {
    return Blocks(plan, row_shape(plan, true)).count() / plan.groups_of(plan);
  }

  [[nodiscard]] int64_t row_scratch_bytes(const RowPlan&) const override { return 0; }

  void rows(const RowPlan& plan, Stream) const override {
    const bool transposed = has_transposed(plan) && plan.dim[0].size > tuning::kNarrowRow;
    const RowKernel kernel = kernels_for(plan.precision).rows(plan.row_formula);
    const PairedRows paired(plan);
    Blocks(plan, row_shape(plan, plan.sum_slots != 0)).for_each([&](Block block, int64_t index) {
      for (unsigned left = plan.sum_slots; left != 0; left &= left - 1) {
        BlockOperand& slice = block.operand[std::countr_zero(left)];
        slice.data += index % plan.slices * plan.slice_elements() * slice.stride;
      }
      PairedRows::Buffers buffers;
      block = paired.of(block, buffers);
      if (!transposed) return kernel(block, plan.row_options);
      const DenseCopies copies(block, /*written=*/~0U << plan.first_output);
      kernel(copies.block(), plan.row_options);
      copies.write_back();
    });
  }

  void weighted_sum(const WeightedSumPlan& plan, Stream) const override {
    const auto kernel = kernels_for(plan.precision).weighted_sum;
    const int64_t columns = std::min(plan.dim[0].size, tuning::kSumColumns);
    const Blocks blocks(plan, {columns, ceil_div(tuning::kBlockElements, columns * plan.terms)});
    blocks.for_each([&](const Block& block, int64_t) { kernel(block, plan); }, plan.terms);
  }

  [[nodiscard]] int64_t plane_slice(const PlanePlan& plan) const override {
    return plane_slice_of(plan);
  }
  void planes(const PlanePlan& plan, Stream) const override { run_planes(plan); }
  void groups(const GroupPlan& plan, Stream) const override { run_groups(plan); }
  void quantise(const QuantPlan& plan, Stream) const override { run_quantise(plan); }
  void route(const RouterPlan& plan, Stream) const override { run_router(plan); }
  void sort_by_expert(const ExpertSortPlan& plan, Stream) const override {
    run_sort_by_expert(plan);
  }

  void loss(const LossPlan& plan, Stream) const override {
    const auto kernel = kernels_for(plan.precision).loss;
    const bool transposed = has_transposed(plan) && plan.dim[0].size > tuning::kNarrowLossRow;
    Blocks(plan, Blocks::whole_rows(plan)).for_each([&](const Block& block, int64_t) {
      if (!transposed) return kernel(block, plan);
      // Only the logits can be transposed, and the rest is written where it lies.
      kernel(DenseCopies(block, /*written=*/0).block(), plan);
    });
  }
};

}  // namespace

const Engine& engine() {
  static const CpuEngine instance;
  return instance;
}

}  // namespace fusewise::cpu
