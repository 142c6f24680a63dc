#include "cpu/transposed.h"

#include <algorithm>
#include <cstring>

namespace fusewise::cpu {
namespace {

bool is_transposed(int64_t stride, int64_t row_stride) {
  return row_stride > 0 && row_stride < stride;
}

// A few columns at a time, so that the lines of both sides stay in the first-level cache.
template <class Word>
void copy_matrix(const BlockOperand& to, const BlockOperand& from, int64_t rows, int64_t columns) {
  const auto [to_stride, from_stride] = std::pair(to.stride, from.stride);
  for (int64_t first = 0; first < columns; first += tuning::kTransposedColumns) {
    const int64_t count = std::min(tuning::kTransposedColumns, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      char* const target = to.data + row * to.row_stride + first * to_stride;
      const char* const source = from.data + row * from.row_stride + first * from_stride;
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(target + i * to_stride, source + i * from_stride, sizeof(Word));
      }
    }
  }
}

void copy_operand(const BlockOperand& to, const BlockOperand& from, const Block& block) {
  const int size = size_of(to.dtype);
  const auto copy = size == 1   ? copy_matrix<uint8_t>
                    : size == 2 ? copy_matrix<uint16_t>
                    : size == 4 ? copy_matrix<uint32_t>
                                : copy_matrix<uint64_t>;
  copy(to, from, block.rows, block.columns);
}

}  // namespace

bool has_transposed(const Plan& plan) {
  for (int s = 0; plan.rank > 1 && s < slot::kCount; ++s) {
    if (is_transposed(plan.dim[0].stride[s], plan.dim[1].stride[s])) return true;
  }
  return false;
}

DenseCopies::DenseCopies(const Block& block, unsigned written)
    : original_(block), dense_(block), written_(written) {
  for (int s = 0; s < slot::kCount; ++s) {
    BlockOperand& operand = dense_.operand[s];
    if (!is_transposed(operand.stride, operand.row_stride)) continue;
    operand.stride = size_of(operand.dtype);
    // A cache line more, so that the rows do not all fall into one cache set.
    operand.row_stride = block.columns * operand.stride + 64;
    buffers_[s].reset(new char[block.rows * operand.row_stride]);
    operand.data = buffers_[s].get();
    if ((written >> s & 1) == 0) copy_operand(operand, block.operand[s], block);
  }
}

void DenseCopies::write_back() const {
  for (int s = 0; s < slot::kCount; ++s) {
    if (buffers_[s] && (written_ >> s & 1) != 0) {
      copy_operand(original_.operand[s], dense_.operand[s], original_);
    }
  }
}

}  // namespace fusewise::cpu
