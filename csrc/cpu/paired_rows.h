// Lays out what a rotary formula reads of other columns, so that the row loop finds all of an
// element's inputs in one column. Since they are copies, the loop may also work in place.
//
//   const PairedRows paired(plan);          // once
//   PairedRows::Buffers buffers;            // for each block
//   kernel(paired.of(block, buffers));
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu/block.h"

namespace fusewise::cpu {

class PairedRows {
 public:
  using Buffers = std::unique_ptr<char[]>[slot::kCount];

  explicit PairedRows(const RowPlan& plan);

  [[nodiscard]] Block of(Block block, Buffers& buffers) const;

 private:
  void copy_row(char* to, const char* from, const BlockOperand& operand, Reads reads) const;

  std::span<const OperandInfo> inputs_;
  RotaryPairs pairs_;
  std::vector<float> signs_;  // Empty unless the formula is rotary.
};

}  // namespace fusewise::cpu
