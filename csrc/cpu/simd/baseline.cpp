// Portable 16-byte vectors: SSE2 on x86-64, NEON on Arm. The float64 kernels are built here too.
#include "cpu/simd/shared.h"

#define FUSEWISE_ISA baseline
#define FUSEWISE_REGISTER_BYTES 16
#include "cpu/simd/vec.h"

#ifndef __aarch64__
template <>
constexpr bool fusewise::math::kHasFma<fusewise::cpu::baseline::Vec> = false;
#endif

namespace fusewise::cpu::baseline {

FUSEWISE_INLINE Floats native_fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

FUSEWISE_INLINE Floats native_max(Floats a, Floats b) { return a > b ? a : b; }
FUSEWISE_INLINE Floats native_min(Floats a, Floats b) { return a < b ? a : b; }

FUSEWISE_INLINE Floats native_sqrt(Floats x) {
#if defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

FUSEWISE_INLINE Floats native_floor(Floats x) {
  const Floats nearest = (x + float(math::kRoundingShift)) - float(math::kRoundingShift);
  return nearest + __builtin_convertvector(nearest > x, Floats);
}

FUSEWISE_INLINE bool any_above(Vec x, float limit) {
  const Mask above = x > Vec(limit);
  const Ints either = above.low | above.high;
  return (either[0] | either[1] | either[2] | either[3]) != 0;
}

using Halves = uint16_t __attribute__((vector_size(8)));

FUSEWISE_INLINE Bits load_halves(const char* from) {
  Halves halves[2];
  std::memcpy(halves, from, sizeof(halves));
  return {__builtin_convertvector(halves[0], Words), __builtin_convertvector(halves[1], Words)};
}

FUSEWISE_INLINE void store_halves(char* to, Bits bits) {
  const Halves halves[2] = {__builtin_convertvector(bits.low, Halves),
                            __builtin_convertvector(bits.high, Halves)};
  std::memcpy(to, halves, sizeof(halves));
}

FUSEWISE_INLINE Vec load_bfloat16(const char* from) {
  return from_bits(shift_left<16>(load_halves(from)));
}

FUSEWISE_INLINE void store_bfloat16(char* to, Vec x) {
  store_halves(to, shift_right<16>(round_to_bfloat16(x)));
}

constexpr uint32_t kHalfRebias = (127 - 15) << 23;

FUSEWISE_INLINE Vec load_float16(const char* from) {
  const Bits half = load_halves(from);
  const Bits unsigned_half = half & Bits(0x7fff);
  const Bits normal = shift_left<13>(unsigned_half) + Bits(kHalfRebias);
  const Vec order = to_float(unsigned_half);
  const Bits finite = select(order < Vec(0x400), to_bits(order * Vec(0x1p-24)), normal);
  const Bits magnitude = select(order < Vec(0x7c00), finite, normal | Bits(0x7f800000));
  return from_bits(magnitude | shift_left<16>(half & Bits(0x8000)));
}

FUSEWISE_INLINE void store_float16(char* to, Vec x) {
  const Vec size = clamp_max(abs(x), Vec(65536));  // Which comes out as infinity.
  const Bits half = round_to_narrow<10, 15>(size);
  const Bits sign = shift_right<16>(to_bits(x)) & Bits(0x8000);
  store_halves(to, select(x == x, half, Bits(0x7e00)) | sign);
}

FUSEWISE_INLINE void store_low_bytes(char* to, Bits bits) {
  using Bytes = uint8_t __attribute__((vector_size(4)));
  const Bytes bytes[2] = {__builtin_convertvector(bits.low, Bytes),
                          __builtin_convertvector(bits.high, Bytes)};
  std::memcpy(to, bytes, sizeof(bytes));
}

FUSEWISE_INLINE Vec load_floats(const char* from, int64_t count) {
  float floats[kWidth] = {};
  std::memcpy(floats, from, 4 * count);
  Vec x;
  std::memcpy(&x.low, floats, sizeof(Floats));
  std::memcpy(&x.high, floats + kLanes, sizeof(Floats));
  return x;
}

FUSEWISE_INLINE void store_floats(char* to, int64_t count, Vec x) {
  std::memcpy(to, &x, 4 * count);
}

FUSEWISE_INLINE void pad_few(char* to, const char* from, int64_t bytes) {
  std::memset(to, 0, sizeof(Vec));
  std::memcpy(to, from, bytes);
}

FUSEWISE_INLINE void copy_few(char* to, const char* from, int64_t bytes) {
  std::memcpy(to, from, bytes);
}

}  // namespace fusewise::cpu::baseline

// Before the formulas that use it, since a double has no argument-dependent lookup.
namespace fusewise::math {
inline double round_to(double x, DType dtype) {
  return dtype == DType::Float64 ? x : round_to(cpu::baseline::Vec(x), dtype).low[0];
}
}  // namespace fusewise::math

#include "cpu/kernels/double_kernels.h"
