// A kernel that walks along the rows of a transposed tensor would take one element from each cache
// line. This gives it dense copies of such operands instead, which use each line whole.
//
//   const DenseCopies copies(block, /*written=*/1U << slot::kOutput);
//   kernel(copies.block());
//   copies.write_back();
#pragma once

#include <memory>

#include "cpu/block.h"

namespace fusewise::cpu {

// Whether some operand has neighbouring rows closer together than neighbouring columns.
bool has_transposed(const Plan& plan);

class DenseCopies {
 public:
  // `written` has a bit for each slot that the kernel writes and does not read.
  DenseCopies(const Block& block, unsigned written);

  [[nodiscard]] const Block& block() const { return dense_; }
  void write_back() const;

 private:
  const Block& original_;
  Block dense_;
  unsigned written_;
  std::unique_ptr<char[]> buffers_[slot::kCount];
};

}  // namespace fusewise::cpu
