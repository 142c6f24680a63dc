// AVX-512 (F, BW, DQ, VL), and its bfloat16 conversion where the processor has it.
#ifdef __x86_64__
#include "cpu/simd/shared.h"

FUSEWISE_TARGET_BEGIN("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi2")
#define FUSEWISE_ISA avx512
#define FUSEWISE_REGISTER_BYTES 64
#include "cpu/simd/vec.h"

namespace fusewise::cpu::avx512 {

// The masked forms, with every lane on: g++ 12 warns that the unmasked ones read an undefined
// value.
constexpr __mmask16 kAll = 0xffff;
constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

FUSEWISE_INLINE Floats native_fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FUSEWISE_INLINE Floats native_max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
FUSEWISE_INLINE Floats native_min(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
FUSEWISE_INLINE Floats native_sqrt(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
FUSEWISE_INLINE Floats native_floor(Floats x) {
  return _mm512_maskz_roundscale_ps(kAll, x, kRoundDown);
}

FUSEWISE_INLINE bool any_above(Vec x, float limit) {
  const Floats bound = Vec(limit).low;
  return _kortestz_mask16_u8(_mm512_cmp_ps_mask(x.low, bound, _CMP_GT_OQ),
                             _mm512_cmp_ps_mask(x.high, bound, _CMP_GT_OQ)) == 0;
}

FUSEWISE_INLINE Vec fast_reciprocal(Vec x, math::Short) {
  return {_mm512_maskz_rcp14_ps(kAll, x.low), _mm512_maskz_rcp14_ps(kAll, x.high)};
}

// scalef takes the floor itself, and it and reduce are right at the infinities.
template <class Precision>
FUSEWISE_INLINE Vec fast_exp2(Vec x, Precision precision) {
  const Vec fraction{_mm512_maskz_reduce_ps(kAll, x.low, kRoundDown),
                     _mm512_maskz_reduce_ps(kAll, x.high, kRoundDown)};
  const Vec power = math::exp2_of_fraction(fraction, precision);
  return {_mm512_maskz_scalef_ps(kAll, power.low, x.low),
          _mm512_maskz_scalef_ps(kAll, power.high, x.high)};
}

constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

FUSEWISE_INLINE Vec load_bfloat16(const char* from) {
  constexpr __mmask32 kUpperHalves = 0xaaaaaaaa;
  const __m512i packed = _mm512_loadu_si512(from);
  return {Floats(_mm512_maskz_permutexvar_epi16(kUpperHalves, __m512i(kLaneNumbers << 16), packed)),
          Floats(_mm512_maskz_permutexvar_epi16(kUpperHalves, __m512i((kLaneNumbers + 16) << 16),
                                                packed))};
}

// As round_to_bfloat16, in fewer instructions.
FUSEWISE_INLINE __m512i rounded_upper_halves(Floats x) {
  constexpr int kDefaultNaN =
      0x11111133;  // For fixupimm: keeps numbers, and gives NaN no payload to carry.
  const auto bits =
      __m512i(_mm512_maskz_fixupimm_ps(kAll, x, x, _mm512_set1_epi32(kDefaultNaN), 0));
  const __m512i below_half = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
  return _mm512_mask_add_epi32(below_half, _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000)),
                               bits, _mm512_set1_epi32(0x8000));
}

FUSEWISE_INLINE void store_bfloat16(char* to, Vec x) {
  // The instruction would flush a subnormal.
  constexpr int kSubnormal = 0x20;
  if (__builtin_cpu_supports("avx512bf16") &&
      _kortestz_mask16_u8(_mm512_fpclass_ps_mask(x.low, kSubnormal),
                          _mm512_fpclass_ps_mask(x.high, kSubnormal)) != 0) {
    // Volatile, so that it is never hoisted above the test.
    __m512i packed;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(packed) : "v"(x.low), "v"(x.high));
    _mm512_storeu_si512(to, packed);
  } else {
    const Words upper_halves = (kLaneNumbers * 4 + 1) | (kLaneNumbers * 4 + 3) << 16;
    _mm512_storeu_si512(
        to, _mm512_permutex2var_epi16(rounded_upper_halves(x.low), __m512i(upper_halves),
                                      rounded_upper_halves(x.high)));
  }
}

FUSEWISE_INLINE Vec load_float16(const char* from) {
  const auto* halves = reinterpret_cast<const __m256i*>(from);
  return {_mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(halves)),
          _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(halves + 1))};
}

FUSEWISE_INLINE void store_float16(char* to, Vec x) {
  auto* halves = reinterpret_cast<__m256i*>(to);
  _mm256_storeu_si256(halves, _mm512_maskz_cvtps_ph(kAll, x.low, _MM_FROUND_TO_NEAREST_INT));
  _mm256_storeu_si256(halves + 1, _mm512_maskz_cvtps_ph(kAll, x.high, _MM_FROUND_TO_NEAREST_INT));
}

FUSEWISE_INLINE void store_low_bytes(char* to, Bits bits) {
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm512_maskz_cvtepi32_epi8(kAll, __m512i(bits.low)));
  _mm_storeu_si128(halves + 1, _mm512_maskz_cvtepi32_epi8(kAll, __m512i(bits.high)));
}

FUSEWISE_INLINE void copy_few(char* to, const char* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) {
    const __mmask64 mask = _bzhi_u64(~uint64_t{0}, unsigned(bytes - at));
    _mm512_mask_storeu_epi8(to + at, mask, _mm512_maskz_loadu_epi8(mask, from + at));
  }
}

// It stores whole registers, since a load would have to wait for a part of one to reach the cache.
FUSEWISE_INLINE void pad_few(char* to, const char* from, int64_t bytes) {
  for (int64_t at = 0; at < int64_t{sizeof(Vec)}; at += 64) {
    const __mmask64 mask = _bzhi_u64(~uint64_t{0}, unsigned(std::max<int64_t>(bytes - at, 0)));
    _mm512_store_si512(to + at, _mm512_maskz_loadu_epi8(mask, from + std::min(at, bytes)));
  }
}

FUSEWISE_INLINE __mmask16 first_lanes(int64_t count) {
  return __mmask16(_bzhi_u32(kAll, unsigned(count)));
}

// A mask is used only where it must be, since some processors are slow with one.
FUSEWISE_INLINE Vec load_floats(const char* from, int64_t count) {
  if (count < kLanes) return {_mm512_maskz_loadu_ps(first_lanes(count), from), Floats{}};
  if (count == kLanes) return {_mm512_loadu_ps(from), Floats{}};
  return {_mm512_loadu_ps(from), _mm512_maskz_loadu_ps(first_lanes(count - kLanes), from + 64)};
}

FUSEWISE_INLINE void store_floats(char* to, int64_t count, Vec x) {
  if (count < kLanes) return _mm512_mask_storeu_ps(to, first_lanes(count), x.low);
  _mm512_storeu_ps(to, x.low);
  if (count > kLanes) _mm512_mask_storeu_ps(to + 64, first_lanes(count - kLanes), x.high);
}

}  // namespace fusewise::cpu::avx512

#include "cpu/kernels/kernels.h"
FUSEWISE_TARGET_END
#endif
