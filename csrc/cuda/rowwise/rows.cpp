// The host side of the row engine: scratch memory, and the launches that a plan needs.
#include <array>
#include <utility>

#include "cuda/common/split.h"
#include "cuda/engine.h"
#include "cuda/rowwise/row_config.h"
#include "math/rowwise/row_table.h"

namespace fusewise::cuda {
namespace {

struct CountSlices {
  template <class F>
  static int64_t visit(const RowPlan& plan) {
    const RowLaunchConfig config = RowLaunchConfig::of(plan.dim[0].size);
    const int64_t blocks = ceil_div(plan.elements() / plan.slice_elements(), config.rows);
    const int threads = column_sum_threads<F>(size_of(plan.operand[0].dtype) == 2);
    return blocks_in_turns(blocks, plan.groups_of(plan), threads / (config.threads * config.rows));
  }
};

struct CountScratchBytes {
  template <class F>
  static int64_t visit(const RowPlan& plan) {
    const int64_t width = plan.dim[0].size;
    const int64_t segments = ceil_div(width, segment_of<F>(width));
    if (segments == 1) return 0;
    return plan.elements() / width * segments * F::kSums * int64_t{sizeof(double)};
  }
};

void clear_column_sums(const RowPlan& plan, Stream stream) {
  for (unsigned left = plan.sum_slots; left != 0; left &= left - 1) {
    const Operand& partials = plan.operand[std::countr_zero(left)];
    fill_with_zeros(partials.data, plan.slices * plan.slice_elements() * size_of(partials.dtype),
                    stream);
  }
}

}  // namespace

int64_t count_row_slices(const RowPlan& plan) {
  return visit_row_formula<CountSlices>(plan.row_formula, plan);
}

int64_t count_row_scratch_bytes(const RowPlan& plan) {
  return visit_row_formula<CountScratchBytes>(plan.row_formula, plan);
}

void launch_rows(const RowPlan& plan, Stream stream) {
#define FUSEWISE_LAUNCHER(name, Formula) &launch_row_formula<math::Formula>,
  static constexpr std::array kLaunchers{FUSEWISE_CUDA_ROW_FORMULAS(FUSEWISE_LAUNCHER)};
#undef FUSEWISE_LAUNCHER
  bool first = true;
  for_each_run_of_rows(plan, [&](const Plan& subplan) {
    if (std::exchange(first, false) && accumulates(plan, subplan)) clear_column_sums(plan, stream);
    kLaunchers.at(size_t(plan.row_formula))(plan, subplan, stream);
  });
}

}  // namespace fusewise::cuda
