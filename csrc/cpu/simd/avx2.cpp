// AVX2, with FMA and F16C.
#ifdef __x86_64__
#include "cpu/simd/shared.h"

FUSEWISE_TARGET_BEGIN("avx2,fma,f16c")
#define FUSEWISE_ISA avx2
#define FUSEWISE_REGISTER_BYTES 32
#include "cpu/simd/vec.h"

namespace fusewise::cpu::avx2 {

FUSEWISE_INLINE Floats native_fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FUSEWISE_INLINE Floats native_max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FUSEWISE_INLINE Floats native_min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
FUSEWISE_INLINE Floats native_sqrt(Floats x) { return _mm256_sqrt_ps(x); }
FUSEWISE_INLINE Floats native_floor(Floats x) { return _mm256_floor_ps(x); }

FUSEWISE_INLINE bool any_above(Vec x, float limit) {
  const Mask above = x > Vec(limit);
  return _mm256_movemask_ps(Floats(above.low | above.high)) != 0;
}

// For these the compiler would choose two vpermd a register, which is slow on AMD processors.
template <int kFirst>
FUSEWISE_INLINE Floats every_other_lane(Vec x) {
  const __m256 by_half = _mm256_shuffle_ps(x.low, x.high, kFirst == 0 ? 0b10001000 : 0b11011101);
  return Floats(_mm256_permute4x64_pd(__m256d(by_half), 0b11011000));
}

template <int kFirst>
FUSEWISE_INLINE Vec every_other(Vec a, Vec b) {
  return {every_other_lane<kFirst>(a), every_other_lane<kFirst>(b)};
}

FUSEWISE_INLINE Vec interleave(Floats a, Floats b) {
  const __m256 low = _mm256_unpacklo_ps(a, b);
  const __m256 high = _mm256_unpackhi_ps(a, b);
  return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
}

FUSEWISE_INLINE __m128i load_eight(const char* from, int which) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + which);
}

FUSEWISE_INLINE Vec load_bfloat16(const char* from) {
  return from_bits(shift_left<16>(Bits{Words(_mm256_cvtepu16_epi32(load_eight(from, 0))),
                                       Words(_mm256_cvtepu16_epi32(load_eight(from, 1)))}));
}

FUSEWISE_INLINE void store_bfloat16(char* to, Vec x) {
  const Bits halves = shift_right<16>(round_to_bfloat16(x));
  const __m256i by_half = _mm256_packs_epi32(__m256i(halves.low), __m256i(halves.high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permute4x64_epi64(by_half, 0b11011000));
}

FUSEWISE_INLINE Vec load_float16(const char* from) {
  return {_mm256_cvtph_ps(load_eight(from, 0)), _mm256_cvtph_ps(load_eight(from, 1))};
}

FUSEWISE_INLINE void store_float16(char* to, Vec x) {
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

FUSEWISE_INLINE void store_low_bytes(char* to, Bits bits) {
  const Bits bytes = bits & Bits(0xff);
  const __m256i halves = _mm256_permute4x64_epi64(
      _mm256_packs_epi32(__m256i(bytes.low), __m256i(bytes.high)), 0b11011000);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

FUSEWISE_INLINE void copy_few(char* to, const char* from, int64_t bytes) {
  std::memcpy(to, from, bytes);
}

FUSEWISE_INLINE __m256i first_lanes(int64_t count) {
  return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count));
}

FUSEWISE_INLINE Vec load_floats(const char* from, int64_t count) {
  const auto* floats = reinterpret_cast<const float*>(from);
  return {_mm256_maskload_ps(floats, first_lanes(count)),
          _mm256_maskload_ps(floats + kLanes, first_lanes(count - kLanes))};
}

FUSEWISE_INLINE void store_floats(char* to, int64_t count, Vec x) {
  auto* floats = reinterpret_cast<float*>(to);
  _mm256_maskstore_ps(floats, first_lanes(count), x.low);
  _mm256_maskstore_ps(floats + kLanes, first_lanes(count - kLanes), x.high);
}

// It stores whole registers, since a load would have to wait for a part of one to reach the cache.
FUSEWISE_INLINE void pad_few(char* to, const char* from, int64_t bytes) {
  const Vec words = load_floats(from, bytes / 4);
  _mm256_store_ps(reinterpret_cast<float*>(to), words.low);
  _mm256_store_ps(reinterpret_cast<float*>(to) + kLanes, words.high);
  if (bytes % 4 != 0) std::memcpy(to + bytes - 2, from + bytes - 2, 2);
}

}  // namespace fusewise::cpu::avx2

#include "cpu/kernels/kernels.h"
FUSEWISE_TARGET_END
#endif
