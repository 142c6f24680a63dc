// How the row kernels share a row among threads and blocks.
#pragma once

#include "cuda/common/arguments.h"
#include "cuda/common/launch.h"
#include "cuda/tuning.h"
#include "math/rowwise/rows.h"

namespace fusewise::cuda {

// Tiny rows are one thread's share. Held rows fit the registers of a block; long ones do not.
enum class Length { Tiny, Held, Long };

constexpr Length length_of(int64_t width) {
  if (width <= kShare) return Length::Tiny;
  return width <= tuning::kLongestHeldRow ? Length::Held : Length::Long;
}

constexpr int kMostHeld = tuning::kRowShares * kShare;  // Elements of a thread.

// How threads share rows. It depends on the width alone, and so does the order of a row's sum.
struct RowLaunchConfig {
  int lanes;    // Of a team (row_fragment.cuh).
  int threads;  // For one row.
  int rows;     // Of a block.

  static RowLaunchConfig of(int64_t width) {
    if (length_of(width) == Length::Long) return {kWarp, tuning::kLongRowThreads, 1};
    const int64_t wanted = ceil_div(width, kMostHeld);
    if (wanted > kWarp) return {kWarp, int(ceil_div(wanted, kWarp) * kWarp), 1};
    const int lanes = power_of_two_covering(wanted, kWarp);
    return {lanes, lanes, tuning::kNarrowRowThreads / lanes};
  }
};

// The columns that one block takes of a row. It depends on the width alone.
template <class F>
int64_t segment_of(int64_t width) {
  if (F::kCentres || width <= tuning::kLongestWholeRow) return width;
  return ceil_div(width, tuning::kRowSegment * tuning::kMostRowSegments) * tuning::kRowSegment;
}

// The threads that an SM holds of a kernel that adds up columns.
template <class F>
constexpr int column_sum_threads(bool narrow_dtype) {
  return tuning::column_sum_threads(narrow_dtype, math::RowTraits<F>::kOutputs);
}

// For one of `groups`, whose work is `pieces`, where all blocks run at once and an SM holds
// `resident`. Each takes as many pieces as the next, or nearly.
inline int64_t blocks_in_turns(int64_t pieces, int64_t groups, int resident) {
  const int64_t all = int64_t{multiprocessors()} * std::max(1, resident);
  return ceil_div(pieces, ceil_div(pieces, std::max<int64_t>(all / groups, 1)));
}

// Whether a block visits its slice of the column sums more than once, and so must add to it.
inline bool accumulates(const RowPlan& plan, const Plan& subplan) {
  return plan.sum_slots != 0 &&
         (subplan.elements() < plan.elements() || length_of(plan.dim[0].size) == Length::Long);
}

// Defined in row_launch.cuh, and instantiated by the file of the formula's group.
template <class F>
void launch_row_formula(const RowPlan& plan, const Plan& subplan, Stream stream);

}  // namespace fusewise::cuda
