// The CPU's value type. An instruction set's file defines FUSEWISE_ISA (its namespace) and
// FUSEWISE_REGISTER_BYTES, includes this, and then defines the functions declared at the end.
#pragma once

#include "cpu/simd/shared.h"
#include "math/common/approximate.h"

namespace fusewise::cpu::FUSEWISE_ISA {

using Floats = float __attribute__((vector_size(FUSEWISE_REGISTER_BYTES)));
using Words = uint32_t __attribute__((vector_size(FUSEWISE_REGISTER_BYTES)));
using Ints = int32_t __attribute__((vector_size(FUSEWISE_REGISTER_BYTES)));
constexpr int kLanes = FUSEWISE_REGISTER_BYTES / 4;

// Two registers: they fill one with 16-bit elements, and give two independent chains of work.
template <class Register>
struct RegisterPair {
  Register low;
  Register high;

  RegisterPair() = default;
  FUSEWISE_INLINE RegisterPair(Register first, Register second) : low(first), high(second) {}
  FUSEWISE_INLINE explicit RegisterPair(double constant) {
    using Element = std::remove_reference_t<decltype(low[0])>;
    low = high = Element(constant) - Register{};
  }
};
using Vec = RegisterPair<Floats>;
using Bits = RegisterPair<Words>;
using Mask = RegisterPair<Ints>;
constexpr int kWidth = 2 * kLanes;

#define FUSEWISE_OPERATOR(Result, op)                                                      \
  template <class Register>                                                                \
  FUSEWISE_INLINE Result operator op(RegisterPair<Register> a, RegisterPair<Register> b) { \
    return {a.low op b.low, a.high op b.high};                                             \
  }
FUSEWISE_OPERATOR(RegisterPair<Register>, +)
FUSEWISE_OPERATOR(RegisterPair<Register>, -)
FUSEWISE_OPERATOR(RegisterPair<Register>, *)
FUSEWISE_OPERATOR(RegisterPair<Register>, /)
FUSEWISE_OPERATOR(RegisterPair<Register>, &)
FUSEWISE_OPERATOR(RegisterPair<Register>, |)
FUSEWISE_OPERATOR(RegisterPair<Register>, ^)
FUSEWISE_OPERATOR(Mask, <)
FUSEWISE_OPERATOR(Mask, <=)
FUSEWISE_OPERATOR(Mask, >)
FUSEWISE_OPERATOR(Mask, >=)
FUSEWISE_OPERATOR(Mask, ==)
#undef FUSEWISE_OPERATOR

FUSEWISE_INLINE Vec operator-(Vec x) { return {-x.low, -x.high}; }

template <class Register>
FUSEWISE_INLINE RegisterPair<Register> select(Mask mask, RegisterPair<Register> a,
                                              RegisterPair<Register> b) {
  return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
}

FUSEWISE_INLINE Bits to_bits(Vec x) { return {Words(x.low), Words(x.high)}; }
FUSEWISE_INLINE Vec from_bits(Bits bits) { return {Floats(bits.low), Floats(bits.high)}; }

FUSEWISE_INLINE Vec to_float(Bits bits) {
  return {__builtin_convertvector(Ints(bits.low), Floats),
          __builtin_convertvector(Ints(bits.high), Floats)};
}

template <int kCount>
FUSEWISE_INLINE Bits shift_left(Bits bits) {
  return {bits.low << kCount, bits.high << kCount};
}

template <int kCount>
FUSEWISE_INLINE Bits shift_right(Bits bits) {
  return {Words(Ints(bits.low) >> kCount), Words(Ints(bits.high) >> kCount)};
}

// The instruction set's part. The maximum and minimum give `b` if either is NaN.
FUSEWISE_INLINE Floats native_fma(Floats a, Floats b, Floats c);
FUSEWISE_INLINE Floats native_max(Floats a, Floats b);
FUSEWISE_INLINE Floats native_min(Floats a, Floats b);
FUSEWISE_INLINE Floats native_sqrt(Floats x);
FUSEWISE_INLINE Floats native_floor(Floats x);  // For |x| < 2^22.
FUSEWISE_INLINE bool any_above(Vec x, float limit);
FUSEWISE_INLINE Vec load_bfloat16(const char* from);
FUSEWISE_INLINE Vec load_float16(const char* from);
FUSEWISE_INLINE void store_bfloat16(char* to, Vec x);

FUSEWISE_INLINE void store_float16(char* to, Vec x);
FUSEWISE_INLINE void store_low_bytes(char* to, Bits bits);
// Copies fewer than sizeof(Vec) bytes, to or from a buffer of that size.
FUSEWISE_INLINE void copy_few(char* to, const char* from, int64_t bytes);
// The same into such a buffer, whose other bytes become 0.
FUSEWISE_INLINE void pad_few(char* to, const char* from, int64_t bytes);
// The first `count` lanes. The others are loaded as 0, and not stored.
FUSEWISE_INLINE Vec load_floats(const char* from, int64_t count);
FUSEWISE_INLINE void store_floats(char* to, int64_t count, Vec x);

FUSEWISE_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {native_fma(a.low, b.low, c.low), native_fma(a.high, b.high, c.high)};
}

using std::fma;  // For the same loops over doubles.

FUSEWISE_INLINE Vec clamp_min(Vec x, Vec bound) {
  return {native_max(bound.low, x.low), native_max(bound.high, x.high)};
}

FUSEWISE_INLINE Vec clamp_max(Vec x, Vec bound) {
  return {native_min(bound.low, x.low), native_min(bound.high, x.high)};
}

FUSEWISE_INLINE Vec min_number(Vec x, Vec bound) { return clamp_max(bound, x); }
FUSEWISE_INLINE Vec abs(Vec x) { return from_bits(to_bits(x) & Bits(0x7fffffff)); }

FUSEWISE_INLINE Vec copysign(Vec x, Vec sign) {
  return from_bits(to_bits(abs(x)) | (to_bits(sign) & Bits(0x80000000)));
}

// The two orders differ only for zeros and NaN, where an OR gives -0 and NaN.
FUSEWISE_INLINE Vec smaller(Vec a, Vec b) {
  return from_bits(to_bits(clamp_max(a, b)) | to_bits(clamp_max(b, a)));
}

FUSEWISE_INLINE Vec larger(Vec a, Vec b) { return -smaller(-a, -b); }

template <class Precision>
FUSEWISE_INLINE Vec square_root(Vec x, Precision) {
  return {native_sqrt(x.low), native_sqrt(x.high)};
}

FUSEWISE_INLINE Vec reciprocal_root(Vec x) { return Vec(1) / square_root(x, math::Full{}); }

// An instruction set overloads the next two where it has better.
template <class V, class Precision>
FUSEWISE_INLINE V fast_reciprocal(V x, Precision) {
  return V(1) / x;
}

template <class V, class Precision>
FUSEWISE_INLINE V fast_exp2(V x, Precision precision) {
  const V bounded = math::clamp(x, V(-127), V(128));
  const V floor{native_floor(bounded.low), native_floor(bounded.high)};
  return math::exp2_of_fraction(bounded - floor, precision) *
         math::power_of_two(floor + V(math::kRoundingShift));
}

template <class Fallback>
FUSEWISE_OUTLINE void patch_lanes(float* results, const float* x, float limit) {
  for (int i = 0; i < kWidth; ++i) {
    if (std::fabs(x[i]) > limit) results[i] = Fallback::at(x[i]);
  }
}

template <class Fallback>
FUSEWISE_INLINE Vec patch_large(Vec result, Vec x, float limit, Fallback) {
  if (__builtin_expect(!any_above(abs(x), limit), 1)) return result;
  float lanes[2][kWidth];
  std::memcpy(lanes[0], &result, sizeof(Vec));
  std::memcpy(lanes[1], &x, sizeof(Vec));
  patch_lanes<Fallback>(lanes[0], lanes[1], limit);
  Vec patched;
  std::memcpy(static_cast<void*>(&patched), lanes[0], sizeof(Vec));
  return patched;
}

// To nearest even, in the upper half of each word.
FUSEWISE_INLINE Bits round_to_bfloat16(Vec x) {
  const Bits bits = to_bits(x);
  const Bits rounded = bits + Bits(0x7fff) + (shift_right<16>(bits) & Bits(1));
  return select(x == x, rounded, bits | Bits(0x400000));
}

FUSEWISE_INLINE Vec round_to(Vec x, DType dtype) {
  if (dtype == DType::BFloat16) return from_bits(round_to_bfloat16(x) & Bits(0xffff0000));
  if (dtype != DType::Float16) return x;
  alignas(Floats) char halves[sizeof(Floats)];
  store_float16(halves, x);
  return load_float16(halves);
}

// The pattern of x >= 0 in a narrow float format, rounded to nearest even; no check for overflow.
template <int kMantissaBits, int kExponentBias>
FUSEWISE_INLINE Bits round_to_narrow(Vec x) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = (127 - kExponentBias) << 23;
  const Bits bits = to_bits(x);
  const Bits odd = shift_right<kDropped>(bits) & Bits(1);
  const Bits normal = shift_right<kDropped>(bits + odd - Bits(kRebias - (1 << (kDropped - 1)) + 1));
  // Adding a number whose last place is the format's smallest step rounds a subnormal.
  const Bits anchor(kRebias + ((kDropped + 1) << 23));
  const Bits subnormal = to_bits(x + from_bits(anchor)) - anchor;
  return select(x < from_bits(Bits(kRebias + (1 << 23))), subnormal, normal);
}

// Lane i of the result is lane Source::kOf<i> of a followed by b.
template <class Source, size_t... kLane>
FUSEWISE_INLINE Floats shuffle(Floats a, Floats b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source::template kOf<kLane>...);
#else
  return __builtin_shuffle(a, b, Ints{Source::template kOf<kLane>...});
#endif
}

template <int kFirst>
struct EveryOther {
  template <int kLane>
  static constexpr int kOf = kFirst + 2 * kLane;
};

template <int kFirst>
struct Alternating {
  template <int kLane>
  static constexpr int kOf = kFirst + kLane / 2 + kLane % 2 * kLanes;
};

constexpr auto kAllLanes = std::make_index_sequence<kLanes>{};

// An instruction set overloads these two as well.
template <int kFirst, class V>
FUSEWISE_INLINE V every_other(V a, V b) {
  return {shuffle<EveryOther<kFirst>>(a.low, a.high, kAllLanes),
          shuffle<EveryOther<kFirst>>(b.low, b.high, kAllLanes)};
}

template <class Register>
FUSEWISE_INLINE RegisterPair<Register> interleave(Register a, Register b) {
  return {shuffle<Alternating<0>>(a, b, kAllLanes),
          shuffle<Alternating<kLanes / 2>>(a, b, kAllLanes)};
}

}  // namespace fusewise::cpu::FUSEWISE_ISA
