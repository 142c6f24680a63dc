// Fits a plan to the kernels' 32-bit indexer.
#pragma once

#include <span>

#include "cuda/arguments.h"

namespace fusewise::cuda {

// Where to cut a plan that reaches over 2^31 bytes or has too many dimensions; `dim` is -1 if it
// fits. The summed dimension is never cut.
struct Cut {
  int dim = -1;
  int64_t at = 0;
};
Cut needed_cut(const Plan& plan);

// Calls run(piece) for pieces that fit and together cover the plan.
template <class Run>
void for_each_piece(const Plan& plan, Cut cut, const Run& run) {
  if (cut.dim < 0) return run(plan);
  Plan piece = plan;
  Dim& dim = piece.dim[cut.dim];
  dim.size = cut.at;
  for_each_piece(piece, needed_cut(piece), run);
  dim.size = plan.dim[cut.dim].size - cut.at;
  for (int s = 0; s < slot::kCount; ++s) {
    if (piece.has(s)) piece.operand[s].data += cut.at * dim.stride[s];
  }
  for_each_piece(piece, needed_cut(piece), run);
}

// Over every dimension but the summed one, the innermost in packs of `width`. Port p is slots[p].
void fill_indexer(Indexer& indexer, const Plan& plan, std::span<const int> slots, int width);

// Calls run(piece) for a kernel that walks along each row itself: pieces of whole rows.
template <class Run>
void for_each_run_of_rows(const Plan& plan, const Run& run) {
  Plan rows = plan;
  rows.sum_dim = 0;
  rows.slices = 1;
  for_each_piece(rows, needed_cut(rows), run);
}

}  // namespace fusewise::cuda
