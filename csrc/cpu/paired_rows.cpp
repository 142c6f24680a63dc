#include "cpu/paired_rows.h"

#include <algorithm>
#include <cstring>

#include "math/rowwise/row_info.h"

namespace fusewise::cpu {
namespace {

template <class Word>
void copy_words(char* to, int64_t to_stride, const char* from, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * stride, sizeof(Word));
  }
}

void copy_elements(char* to, int64_t to_stride, const char* from, int64_t stride, int64_t count,
                   int64_t size) {
  if (to_stride == size && stride == size) {
    std::memcpy(to, from, count * size);
    return;
  }
  const auto copy = size == 2   ? copy_words<uint16_t>
                    : size == 4 ? copy_words<uint32_t>
                                : copy_words<uint64_t>;
  copy(to, to_stride, from, stride, count);
}

}  // namespace

PairedRows::PairedRows(const RowPlan& plan)
    : inputs_(RowFormulaInfo::of(plan.row_formula).inputs), pairs_(plan.pairs) {
  if (math::operands_reading(inputs_, Reads::PairSign) == 0) return;
  signs_.resize(plan.dim[0].size);
  for (int64_t c = 0; c < pairs_.columns; ++c) {
    signs_[c] = (pairs_.interleaved ? c % 2 == 0 : c < pairs_.columns / 2) ? -1 : 1;
  }
}

Block PairedRows::of(Block block, Buffers& buffers) const {
  for (size_t n = 0; !signs_.empty() && n < inputs_.size(); ++n) {
    BlockOperand& operand = block.operand[n];
    const Reads reads = inputs_[n].reads;
    if (reads == Reads::PairSign) {
      operand = {{reinterpret_cast<char*>(const_cast<float*>(signs_.data()))}, sizeof(float), 0};
    }
    const bool is_short = inputs_[n].rotary && pairs_.columns < block.columns;
    if (!operand.data || (reads != Reads::Partner && !is_short)) continue;

    const int64_t size = size_of(operand.dtype);
    const int64_t row_bytes = block.columns * size;
    const int64_t rows = operand.row_stride == 0 ? 1 : block.rows;
    buffers[n].reset(new char[rows * row_bytes]);
    for (int64_t row = 0; row < rows; ++row) {
      char* const to = buffers[n].get() + row * row_bytes;
      copy_row(to, operand.data + row * operand.row_stride, operand, reads);
      std::fill(to + pairs_.columns * size, to + row_bytes, 0);
    }
    operand = {{buffers[n].get(), operand.dtype}, size, rows == 1 ? 0 : row_bytes};
  }
  return block;
}

void PairedRows::copy_row(char* to, const char* from, const BlockOperand& operand,
                          Reads reads) const {
  const int64_t size = size_of(operand.dtype);
  if (reads == Reads::Own)
    return copy_elements(to, size, from, operand.stride, pairs_.columns, size);
  const int64_t half = pairs_.columns / 2;
  const int64_t distance = pairs_.interleaved ? 1 : half;
  const int64_t step = pairs_.interleaved ? 2 : 1;
  for (const int64_t first : {int64_t{0}, distance}) {
    copy_elements(to + first * size, step * size, from + (distance - first) * operand.stride,
                  step * operand.stride, half, size);
  }
}

}  // namespace fusewise::cpu
