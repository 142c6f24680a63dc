// Turns a few narrow rows into one vector for each column, and back.
#pragma once

#include "cpu/simd/lanes.h"

namespace fusewise::cpu::FUSEWISE_ISA {

// The rows [first, first + count) of an operand; at most one for each lane.
class NarrowRows {
 public:
  FUSEWISE_INLINE NarrowRows(const BlockOperand& operand, int64_t columns, int64_t first,
                             int64_t count)
      : operand_(operand), columns_(int(columns)), first_(first), count_(count) {}

  FUSEWISE_OUTLINE void read(Vec* columns) const {
    if (are_one_run(8)) return read_run<8>(columns);
    if (are_one_run(4)) return read_run<4>(columns);
    if (are_one_run(2)) return read_run<2>(columns);
    Cursor<FloatLanes> cursor = down_columns();
    for (int c = 0; c < columns_; ++c, cursor.next_row()) {
      cursor.begin_reading_row();
      columns[c] = cursor.read<false>(first_, count_);
    }
  }

  FUSEWISE_OUTLINE void write(const Vec* columns) const {
    if (!operand_.data) return;
    if (are_one_run(8)) return write_run<8>(columns);
    if (are_one_run(4)) return write_run<4>(columns);
    if (are_one_run(2)) return write_run<2>(columns);
    Cursor<FloatLanes> cursor = down_columns();
    for (int c = 0; c < columns_; ++c, cursor.next_row()) {
      cursor.write<false>(first_, count_, columns[c]);
    }
  }

 private:
  [[nodiscard]] FUSEWISE_INLINE Cursor<FloatLanes> down_columns() const {
    BlockOperand turned = operand_;
    turned.stride = operand_.row_stride;
    turned.row_stride = operand_.stride;
    return Cursor<FloatLanes>(turned);
  }

  [[nodiscard]] FUSEWISE_INLINE bool are_one_run(int columns) const {
    return columns_ == columns && count_ == kWidth && operand_.stride == size_of(operand_.dtype) &&
           operand_.row_stride == columns * operand_.stride;
  }

  // Each round parts the even elements from the odd ones, which sorts by one bit of the column.
  // No round copies an array, which the compiler would turn into a slow string instruction.
  template <int kColumns>
  FUSEWISE_INLINE void read_run(Vec* columns) const {
    constexpr int kRounds = __builtin_ctz(kColumns);
    Vec before[kRounds][kColumns];
    FUSEWISE_EACH(v, kColumns) {
      before[0][v] = FloatLanes::load(operand_.data, operand_.dtype, start_of<kColumns>(v));
    }
    FUSEWISE_EACH(round, kRounds) {
      const Vec* const now = before[round];
      Vec* const next = round + 1 < kRounds ? before[round + 1] : columns;
      FUSEWISE_EACH(v, kColumns / 2) {
        const int pair = 2 * v;
        next[v] = every_other<0>(now[pair], now[pair + 1]);
        next[kColumns / 2 + v] = every_other<1>(now[pair], now[pair + 1]);
      }
    }
  }

  template <int kColumns>
  FUSEWISE_INLINE void write_run(const Vec* columns) const {
    constexpr int kRounds = __builtin_ctz(kColumns);
    Vec after[kRounds][kColumns];
    FUSEWISE_EACH(round, kRounds) {
      const Vec* const now = round > 0 ? after[round - 1] : columns;
      FUSEWISE_EACH(v, kColumns / 2) {
        after[round][2 * v] = interleave(now[v].low, now[kColumns / 2 + v].low);
        after[round][2 * v + 1] = interleave(now[v].high, now[kColumns / 2 + v].high);
      }
    }
    FUSEWISE_EACH(v, kColumns) {
      FloatLanes::store(operand_.data, operand_.dtype, start_of<kColumns>(v),
                        after[kRounds - 1][v]);
    }
  }

  template <int kColumns>
  [[nodiscard]] FUSEWISE_INLINE int64_t start_of(int vector) const {
    return first_ * kColumns + int64_t{vector} * kWidth;
  }

  const BlockOperand& operand_;
  int columns_;
  int64_t first_;
  int64_t count_;
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
