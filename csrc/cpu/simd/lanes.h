// Moves vectors between an operand's memory and registers.
#pragma once

#include "cpu/simd/vec.h"

namespace fusewise::cpu::FUSEWISE_ISA {

// Volatile keeps accesses in rising order, which the processor's prefetcher follows best.
using Unaligned =
    float __attribute__((vector_size(FUSEWISE_REGISTER_BYTES), aligned(4), may_alias));
using InMemory = volatile Unaligned;

// Fetches a vector's worth of kType. Unlike the processor's prefetcher, it crosses into a new page.
template <DType kType>
FUSEWISE_INLINE void prefetch(const char* from) {
  constexpr int kLines = int(ceil_div(int64_t{kWidth} * size_of(kType), 64));
  FUSEWISE_EACH(line, kLines) __builtin_prefetch(from + int64_t{64} * line);
}

struct FloatLanes {
  using V = Vec;
  using Scalar = float;
  static constexpr int kCount = kWidth;

  // Elements `first` on of a dense operand. The dtype is tested on every call: the branch is
  // predicted, and one loop then serves every mix of dtypes.
  static FUSEWISE_INLINE Vec load(const char* data, DType dtype, int64_t first) {
    if (dtype == DType::BFloat16) return load_bfloat16(data + 2 * first);
    if (dtype == DType::Float16) return load_float16(data + 2 * first);
    const auto* from = reinterpret_cast<const InMemory*>(data + 4 * first);
    const Floats low = from[0];
    return {low, from[1]};
  }

  static FUSEWISE_INLINE void store(char* data, DType dtype, int64_t first, Vec x) {
    if (dtype == DType::BFloat16) return store_bfloat16(data + 2 * first, x);
    if (dtype == DType::Float16) return store_float16(data + 2 * first, x);
    auto* to = reinterpret_cast<InMemory*>(data + 4 * first);
    to[0] = x.low;
    to[1] = x.high;
  }

  // Up to kCount elements with any stride. The other lanes are zero.
  static FUSEWISE_OUTLINE Vec gather(const char* from, DType dtype, int64_t stride, int64_t count) {
    alignas(Vec) char dense[sizeof(Vec)];
    if (stride == size_of(dtype) || count == 1) {
      pad_few(dense, from, count * size_of(dtype));
    } else {
      std::memset(dense, 0, sizeof(Vec));
      copy(dense, size_of(dtype), from, stride, size_of(dtype), count);
    }
    return load(dense, dtype, 0);
  }

  static FUSEWISE_OUTLINE void scatter(char* to, DType dtype, int64_t stride, int64_t count,
                                       Vec x) {
    alignas(Vec) char dense[sizeof(Vec)];
    store(dense, dtype, 0, x);
    copy(to, stride, dense, size_of(dtype), size_of(dtype), count);
  }

  static FUSEWISE_INLINE float first(Vec x) { return x.low[0]; }

  // The first `count` lanes, and `rest` in the others.
  static FUSEWISE_INLINE Vec head(Vec x, int64_t count, Vec rest) {
    Vec lane;
    for (int i = 0; i < kLanes; ++i) lane.low[i] = float(i), lane.high[i] = float(kLanes + i);
    return select(lane < Vec(double(count)), x, rest);
  }

  static FUSEWISE_INLINE float sum(Vec x) {
    Floats sums = x.low + x.high;
    FUSEWISE_EACH(round, std::countr_zero(unsigned{kLanes})) {
      sums = shuffle<EveryOther<0>>(sums, sums, kAllLanes) +
             shuffle<EveryOther<1>>(sums, sums, kAllLanes);
    }
    return sums[0];
  }

  template <class Word>
  static FUSEWISE_INLINE void copy_each(char* to, int64_t to_stride, const char* from,
                                        int64_t from_stride, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(Word));
    }
  }

  static FUSEWISE_INLINE void copy(char* to, int64_t to_stride, const char* from,
                                   int64_t from_stride, int size, int64_t count) {
    if (to_stride == size && from_stride == size) return copy_few(to, from, count * size);
    if (size == 1) return copy_each<uint8_t>(to, to_stride, from, from_stride, count);
    if (size == 2) return copy_each<uint16_t>(to, to_stride, from, from_stride, count);
    copy_each<uint32_t>(to, to_stride, from, from_stride, count);
  }
};

// Calls step<kWhole>(first, count, ...) for each vector of the columns [begin, end). A macro, so
// that the steps stay ordinary member templates, inlined under their own instruction set.
#define FUSEWISE_FOR_VECTORS(Lanes, begin, end, whole, step, ...)                              \
  do {                                                                                         \
    int64_t first_ = (begin);                                                                  \
    const int64_t end_ = (end);                                                                \
    if constexpr (Lanes::kCount > 1) {                                                         \
      const int64_t body_ = (whole) ? end_ - Lanes::kCount : -1;                               \
      for (; first_ <= body_; first_ += Lanes::kCount) {                                       \
        step<true>(first_, Lanes::kCount __VA_OPT__(, ) __VA_ARGS__);                          \
      }                                                                                        \
    }                                                                                          \
    for (; first_ < end_; first_ += Lanes::kCount) {                                           \
      step<false>(first_,                                                                      \
                  std::min<int64_t>(Lanes::kCount, end_ - first_) __VA_OPT__(, ) __VA_ARGS__); \
    }                                                                                          \
  } while (false)

// A cursor on one operand, which moves down the rows of a block. With kWhole, an access is of a
// full vector and the operand is dense or broadcast; without, anything goes.
template <class Lanes>
class Cursor {
 public:
  using V = typename Lanes::V;

  Cursor() = default;
  FUSEWISE_INLINE explicit Cursor(const BlockOperand& operand)
      : data_(operand.data),
        stride_(operand.stride),
        row_stride_(operand.row_stride),
        dtype_(operand.dtype),
        value_(typename Lanes::Scalar(operand.constant)) {}

  // One cursor on an interleaved pair of operands.
  static FUSEWISE_INLINE Cursor on_pair(const BlockOperand* operands, Pairing pairing) {
    Cursor cursor(operands[pairing == Pairing::Swapped ? 1 : 0]);
    cursor.stride_ /= 2;
    return cursor;
  }

  [[nodiscard]] FUSEWISE_INLINE bool present() const { return data_ != nullptr; }
  [[nodiscard]] FUSEWISE_INLINE bool takes_whole() const {
    return stride_ == 0 || stride_ == size_of(dtype_);
  }

  [[nodiscard]] FUSEWISE_INLINE bool is_dense(DType dtype) const {
    return dtype_ == dtype && stride_ == size_of(dtype);
  }
  [[nodiscard]] FUSEWISE_INLINE bool is_broadcast(DType dtype) const {
    return dtype_ == dtype && stride_ == 0 && present();
  }
  [[nodiscard]] FUSEWISE_INLINE char* data() const { return data_; }

  FUSEWISE_INLINE void begin_reading_row() {
    if (stride_ == 0 && present()) value_ = Lanes::first(Lanes::gather(data_, dtype_, 0, 1));
  }
  FUSEWISE_INLINE void next_row() { data_ += row_stride_; }

  template <bool kWhole>
  [[nodiscard]] FUSEWISE_INLINE V read(int64_t first, int64_t count) const {
    if (__builtin_expect(stride_ == 0, 0)) return V(value_);
    if constexpr (kWhole) {
      return Lanes::load(data_, dtype_, first);
    } else {
      if constexpr (Lanes::kCount > 1) {
        if (is_dense(DType::Float32)) return load_floats(data_ + 4 * first, count);
        if (has_masked_halves()) {
          alignas(V) char halves[sizeof(V)];
          pad_few(halves, data_ + 2 * first, 2 * count);
          return dtype_ == DType::BFloat16 ? load_bfloat16(halves) : load_float16(halves);
        }
      }
      return Lanes::gather(data_ + first * stride_, dtype_, stride_, count);
    }
  }

  template <bool kWhole>
  FUSEWISE_INLINE void write(int64_t first, int64_t count, V x) const {
    if constexpr (kWhole) {
      Lanes::store(data_, dtype_, first, x);
    } else {
      if constexpr (Lanes::kCount > 1) {
        if (is_dense(DType::Float32)) return store_floats(data_ + 4 * first, count, x);
        if (has_masked_halves()) {
          alignas(V) char halves[sizeof(V)];
          dtype_ == DType::BFloat16 ? store_bfloat16(halves, x) : store_float16(halves, x);
          return copy_few(data_ + 2 * first, halves, std::min<int64_t>(2 * count, 2 * kWidth));
        }
      }
      Lanes::scatter(data_ + first * stride_, dtype_, stride_, count, x);
    }
  }

  // `first` and `count` are in pairs.
  template <bool kWhole>
  FUSEWISE_INLINE void read_pairs(int64_t first, int64_t count, Pairing pairing, V* x) const {
    const V low = read<kWhole>(2 * first, std::min<int64_t>(2 * count, kWidth));
    const V high =
        kWhole || count > kLanes ? read<kWhole>(2 * first + kWidth, 2 * count - kWidth) : V(0);
    x[0] = every_other<0>(low, high);
    x[1] = every_other<1>(low, high);
    if (pairing == Pairing::Swapped) exchange(x[0], x[1]);
  }

  template <bool kWhole>
  FUSEWISE_INLINE void write_pairs(int64_t first, int64_t count, Pairing pairing, V even,
                                   V odd) const {
    if (pairing == Pairing::Swapped) exchange(even, odd);
    write<kWhole>(2 * first, std::min<int64_t>(2 * count, kWidth), interleave(even.low, odd.low));
    if (kWhole || count > kLanes) {
      write<kWhole>(2 * first + kWidth, 2 * count - kWidth, interleave(even.high, odd.high));
    }
  }

 private:
  // Whether one masked instruction moves a part of a 16-bit vector, which is then not worth a call.
  [[nodiscard]] FUSEWISE_INLINE bool has_masked_halves() const {
    return FUSEWISE_REGISTER_BYTES == 64 && stride_ == 2 && size_of(dtype_) == 2;
  }

  static FUSEWISE_INLINE void exchange(V& a, V& b) {
    const V old_a = a;
    a = b;
    b = old_a;
  }

  char* data_;
  int64_t stride_;
  int64_t row_stride_;
  DType dtype_;
  typename Lanes::Scalar value_;
};

// kCount neighbouring slots, of which the first two may be interleaved.
template <class Lanes, int kCount, bool kMayPair>
class Cursors {
 public:
  using V = typename Lanes::V;

  FUSEWISE_INLINE Cursors(const BlockOperand* operands, Pairing pairing) : pairing_(pairing) {
    FUSEWISE_EACH(n, kCount) cursor_[n] = Cursor<Lanes>(operands[n]);
    if constexpr (kMayPair) {
      if (paired()) cursor_[0] = cursor_[1] = Cursor<Lanes>::on_pair(operands, pairing);
    }
  }

  FUSEWISE_INLINE const Cursor<Lanes>& operator[](int n) const { return cursor_[n]; }

  [[nodiscard]] FUSEWISE_INLINE bool present() const {
    bool any = false;
    FUSEWISE_EACH(n, kCount) any = any || cursor_[n].present();
    return any;
  }

  [[nodiscard]] FUSEWISE_INLINE bool takes_whole() const {
    bool all = true;
    FUSEWISE_EACH(n, kCount) all = all && cursor_[n].takes_whole();
    return all;
  }

  [[nodiscard]] FUSEWISE_INLINE bool are_dense(DType dtype, bool or_broadcast = false) const {
    bool all = !kMayPair || !paired();
    FUSEWISE_EACH(n, kCount) {
      all = all && (cursor_[n].is_dense(dtype) || (or_broadcast && cursor_[n].is_broadcast(dtype)));
    }
    return all;
  }

  FUSEWISE_INLINE void begin_reading_row() {
    FUSEWISE_EACH(n, kCount) cursor_[n].begin_reading_row();
  }
  FUSEWISE_INLINE void next_row() {
    FUSEWISE_EACH(n, kCount) cursor_[n].next_row();
  }

  template <bool kWhole>
  FUSEWISE_INLINE void read(int64_t first, int64_t count, V* x) const {
    if constexpr (kMayPair) {
      if (paired()) {
        cursor_[0].template read_pairs<kWhole>(first, count, pairing_, x);
        return read_from<2, kWhole>(first, count, x);
      }
    }
    read_from<0, kWhole>(first, count, x);
  }

  // Skips the slots that are absent.
  template <bool kWhole>
  FUSEWISE_INLINE void write(int64_t first, int64_t count, const V* x) const {
    if constexpr (kMayPair) {
      if (paired()) {
        if (present()) cursor_[0].template write_pairs<kWhole>(first, count, pairing_, x[0], x[1]);
        return;
      }
    }
    FUSEWISE_EACH(n, kCount) {
      if (cursor_[n].present()) cursor_[n].template write<kWhole>(first, count, x[n]);
    }
  }

 private:
  [[nodiscard]] FUSEWISE_INLINE bool paired() const {
    return __builtin_expect(pairing_ != Pairing::None, 0);
  }

  template <int kFirst, bool kWhole>
  FUSEWISE_INLINE void read_from(int64_t first, int64_t count, V* x) const {
    FUSEWISE_EACH(n, kCount - kFirst) {
      x[kFirst + n] = cursor_[kFirst + n].template read<kWhole>(first, count);
    }
  }

  Cursor<Lanes> cursor_[std::max(kCount, 1)];
  Pairing pairing_;
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
