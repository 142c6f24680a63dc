// A thread's elements of a row.
//
// A team of up to 32 lanes takes a chunk of the row, of which each lane has a share of eight
// elements, in packs that lie `lanes` packs apart. So a team's accesses are always neighbours, and
// a chunk holds the same elements whatever the width of a pack.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"

namespace fusewise::cuda {

// The lanes of a team whose chunk covers a row, if any does.
constexpr int lanes_covering(int64_t width) {
  return power_of_two_covering(ceil_div(width, kShare), kWarp);
}

// Where one row starts, for each operand.
template <int kOperands>
struct RowStart {
  using Walk = RowWalk<kOperands>;

  uint32_t offset[1][kOperands];

  FUSEWISE_INLINE RowStart(const Walk& walk, uint32_t row) {
    uint32_t index[1] = {min(row, walk.map.offset_calc.count - 1)};
    locate(walk.map.offset_calc, index, offset);
  }
  FUSEWISE_INLINE char* at(const Walk& walk, int operand, int64_t column) const {
    return walk.map.operand[operand].data + offset[0][operand] + column * walk.stride[operand];
  }
};

// kShares shares, of chunks that lie `threads` shares apart. The first chunk of thread 0 starts at
// column `first`, which is inside the row.
template <int kOperands, int kWidth, int kShares>
class RowFragment {
 public:
  using Walk = RowWalk<kOperands>;
  using Column = std::conditional_t<kWidth == 1, int64_t, uint32_t>;
  static constexpr int kPacksInShare = kShare / kWidth;
  static constexpr int kPacks = kShares * kPacksInShare;
  static constexpr int kColumnPacks = kPacks;
  static constexpr int kCount = kShares * kShare;

  // `thread` counts within the `threads` that share the row, in teams of `lanes`.
  FUSEWISE_INLINE RowFragment(const Walk& walk, Column first, int thread, int threads, int lanes)
      : walk_(walk),
        first_(first),
        left_(kWidth == 1 ? uint32_t(min(walk.width - first, int64_t{INT32_MAX}))
                          : uint32_t(walk.width) - first),
        start_((thread & -lanes) * kShare + (thread & (lanes - 1)) * kWidth),
        pack_step_(lanes * kWidth),
        share_step_(threads * kShare) {}

  FUSEWISE_INLINE Column first() const { return first_; }

  // Counted from `first`.
  FUSEWISE_INLINE uint32_t column(int u) const {
    return start_ + u % kPacksInShare * pack_step_ + u / kPacksInShare * share_step_;
  }
  FUSEWISE_INLINE bool inside(int u) const { return column(u) < left_; }

  // A pack past the row's end gets the address of column `first`, so loads need no predicate.
  FUSEWISE_INLINE char* address(const RowStart<kOperands>& row, int operand, int u) const {
    const uint32_t at = inside(u) ? column(u) : 0;
    if constexpr (kWidth == 1) {
      return row.at(walk_, operand, first_) + at * walk_.stride[operand];
    } else {
      return address_of(row, operand, first_ + at);
    }
  }

  // Of any column of the row.
  FUSEWISE_INLINE char* address_of(const RowStart<kOperands>& row, int operand,
                                   Column column) const {
    if constexpr (kWidth == 1) {
      return row.at(walk_, operand, column);
    } else {
      return walk_.map.operand[operand].data +
             (row.offset[0][operand] + column * uint32_t(walk_.stride[operand]));
    }
  }

 private:
  const Walk& walk_;
  Column first_;
  uint32_t left_;
  uint32_t start_;
  uint32_t pack_step_;
  uint32_t share_step_;
};

// The alternative to a RowFragment: one pack from each of kRows evenly spaced rows, all in the same
// columns, so that per-column operands are loaded once for all of them.
template <int kOperands, int kWidth, int kRows>
class MultiRowFragment {
 public:
  using Walk = RowWalk<kOperands>;
  static constexpr int kPacks = kRows;
  static constexpr int kColumnPacks = 1;
  static constexpr int kCount = kRows * kWidth;

  FUSEWISE_INLINE MultiRowFragment(const Walk& walk, uint32_t first_row, uint32_t pack)
      : walk_(walk), column_(pack * kWidth), rows_left_(walk.map.offset_calc.count - first_row) {}

  FUSEWISE_INLINE bool inside(int u) const { return u == 0 || u < rows_left_; }

  // A row past the last gets the address of the fragment's first, so loads need no predicate.
  FUSEWISE_INLINE char* address(const RowStart<kOperands>& row, int operand, int u) const {
    return walk_.map.operand[operand].data +
           (row.offset[0][operand] + column_ * uint32_t(walk_.stride[operand]) +
            (inside(u) ? u : 0) * walk_.map.offset_calc.outer_stride[operand]);
  }

 private:
  const Walk& walk_;
  uint32_t column_;
  uint32_t rows_left_;
};

// The sum of a chunk, as a binary tree over its columns: the same bits for every kWidth.
template <int kWidth, class S>
FUSEWISE_INLINE S chunk_sum(S (&share)[kShare], int lanes) {
  FUSEWISE_UNROLL(level, 4) {
    const int distance = 1 << level;
    FUSEWISE_UNROLL(i, kShare) {
      if (distance == kWidth && i % kWidth == 0) share[i] = warp_allreduce(share[i], lanes, Plus{});
    }
    FUSEWISE_UNROLL(i, kShare) {
      if (i % (2 * distance) == distance) share[i - distance] += share[i];
    }
  }
  return share[0];
}

}  // namespace fusewise::cuda
