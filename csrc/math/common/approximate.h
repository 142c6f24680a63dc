// The float32 maths library, for CUDA threads and CPU vectors.
//
// On top of common.h it needs these of V, which are where the hardware differs:
//
//   fast_exp2(x, precision)        2^x; may flush subnormal results
//   fast_reciprocal(x, precision)  1 / x for x >= 1, and 0 at infinity; rounded right if Full
//   square_root(x, precision), reciprocal_root(x), copysign(x, sign)
//   min_number(x, c)           min(x, c), and c where x is NaN
//   to_bits(x), from_bits(i), to_float(i), shift_left<n>(i), shift_right<n>(i) (signed)
//   patch_large(result, x, limit, F{})  result, but F::at(x) where |x| > limit
//   kHasFma<V>                     whether fma rounds once
#pragma once

#include <cmath>
#include <type_traits>

#include "math/common/common.h"
#include "math/common/polynomials.h"

namespace fusewise::math {

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;
constexpr double kInfinity = __builtin_huge_val();
// Adding it rounds |x| < 2^22 to an integer, which then stands in the low bits of the sum.
constexpr double kRoundingShift = 12582912.0;

template <class V>
constexpr bool kHasFma = true;

// 2^n for n in [-126, 127], 0 at -127 and infinity at 128, from n + kRoundingShift.
template <class V>
FUSEWISE_INLINE V power_of_two(V shifted) {
  using Bits = decltype(to_bits(shifted));
  return from_bits(shift_left<23>(to_bits(shifted)) + Bits(0x3f800000));
}

template <class V, class Precision>
FUSEWISE_INLINE V exp2_of_fraction(V fraction, Precision precision) {
  return fma(exp2_polynomial(fraction, precision), fraction, V(1));
}

// Out of line: reducing a large argument takes hundreds of instructions.
template <class V, int kQuarterTurns>
struct LibmSine {
  static FUSEWISE_OUTLINE float at(float x) { return kQuarterTurns == 0 ? sinf(x) : cosf(x); }
};

template <class V, class Precision>
struct Approximate {
  static constexpr bool kShort = std::is_same_v<Precision, Short>;
  static constexpr bool kFull = std::is_same_v<Precision, Full>;

  // The library for a formula that knows only at run time that its results have 16 bits.
  using Cheaper = Approximate<V, std::conditional_t<kFull, Medium, Precision>>;

  static FUSEWISE_INLINE V sqrt(V x) { return square_root(x, Precision{}); }

  static FUSEWISE_INLINE V rsqrt(V x) { return reciprocal_root(x); }

  static FUSEWISE_INLINE V exp(V x) {
    if constexpr (kShort) {
      return quick_exp(x);
    } else {
      // e^x may be finite where 2^n is not, so scale by 2^(n - 1).
      const auto [shifted, rest] = split_exp(clamp(x, V(-87.5), V(89)));
      return fma(rest, V(2), V(2)) * power_of_two(shifted - V(1));
    }
  }

  // e^x as a factor of a result, for x below 88. It is 0 where it would be subnormal, and so have
  // too few bits.
  static FUSEWISE_INLINE V exp_factor(V x) {
    if constexpr (kFull) {
      return normal_exp(x);
    } else {
      return kShort ? quick_exp(x) : select(x < V(-87), V(0), quick_exp(x));
    }
  }

  static FUSEWISE_INLINE V expm1_nonpositive(V x) {
    const auto [shifted, rest] = split_exp(clamp_min(x, V(-87)));
    const V scale = power_of_two(shifted);
    return fma(rest, scale, scale - V(1));
  }

  static FUSEWISE_INLINE V log(V x) {
    using Bits = decltype(to_bits(x));
    const auto subnormal = x < V(0x1p-126);
    const Bits bits = to_bits(select(subnormal, x * V(0x1p23), x));
    // x = 2^exponent (1 + f) with f in [-1/3, 1/3): the constant is the pattern of 2/3.
    const Bits exponent = shift_right<23>(bits - Bits(0x3f2aaaab));
    const V f = from_bits(bits - shift_left<23>(exponent)) - V(1);
    const V doublings = to_float(exponent) - select(subnormal, V(23), V(0));
    const V result = fma(doublings, V(kLn2), fma(log_polynomial(f, Precision{}), f * f, f));
    const V outside = select(x == V(0), V(-kInfinity), V(__builtin_nan("")));
    return select(x > V(0), select(x == V(kInfinity), x, result), outside);
  }

  static FUSEWISE_INLINE V softplus(V x) {
    const V e = kFull ? normal_exp(-abs(x)) : quick_exp(abs(x), V(-1));
    return fma(fma(log1p_polynomial(e, Precision{}), e, V(1)), e, clamp_min(x, V(0)));
  }

  // The logistic function of scale * x.
  static FUSEWISE_INLINE Logistic<V> logistic(V x, V scale) {
    if constexpr (kFull) {
      // At the bounds, 2^n comes out as 0 and as infinity.
      const auto [shifted, r] = reduce(clamp(x * -scale, V(-88), V(89)));
      const V mantissa = fma(fma(expm1_polynomial(r, Full{}), r, V(1)), r, V(1));
      const V power = power_of_two(shifted);
      return with_complement(reciprocal(fma(mantissa, power, V(1))), mantissa * power);
    } else {
      const V e = quick_exp(x, -scale);
      return with_complement(reciprocal(V(1) + e), e);
    }
  }

  static FUSEWISE_INLINE V reciprocal(V x) { return fast_reciprocal(x, Precision{}); }

  static FUSEWISE_INLINE V tanh(V x) {
    const V s = series_square(x);
    const V near_zero = x * fma(tanh_polynomial(s, Precision{}), s, V(1));
    // Beside 1, the exponential's error does not show.
    const V far = fma(Cheaper::logistic(abs(x), V(-2)).p, V(-2), V(1));
    return select(s < V(0.5625), near_zero, copysign(far, x));
  }

  // e^(-x^2 / 2).
  static FUSEWISE_INLINE V gaussian(V x) {
    if constexpr (!kFull) {
      return quick_exp(series_square(x), V(-0.5));
    } else {
      // The exponential would magnify the rounding of x^2, so that is kept in two parts. The
      // square of a's upper half is exact, and at the upper bound the result is 0.
      using Bits = decltype(to_bits(x));
      const V a = clamp(abs(x), V(0x1p-20), V(13.25));
      const V upper = from_bits(to_bits(a) & Bits(0xfffff000));
      const V small = (upper - a) * (upper + a) * V(0.5);
      const V large = upper * upper * V(-0.5);
      const auto [shifted, rest] = split_exp(large + small, large, small);
      return (rest + V(1)) * power_of_two(shifted);
    }
  }

  // From the tail, because 1 + erf cancels for negative x.
  static FUSEWISE_INLINE V normal_cdf(V x) {
    const V a = abs(x);
    V tail;
    if constexpr (kShort) {
      // The polynomial keeps falling beyond its interval, so a needs no clamp.
      tail = fast_exp2(fma(normal_tail_polynomial(a, Short{}), a, V(-1)), Short{});
    } else {
      const V t = reciprocal(fma(a, V(kMillsScale), V(1)));
      tail = gaussian(x) * (t * mills_polynomial(t, Precision{}));
    }
    return select(x < V(0), tail, V(1) - tail);
  }

  static FUSEWISE_INLINE V sin(V x) { return sine<0>(x); }
  static FUSEWISE_INLINE V cos(V x) { return sine<1>(x); }

 private:
  // e^x = 2^n (1 + rest).
  struct SplitExp {
    V shifted;  // n + kRoundingShift
    V rest;
  };

  static constexpr double kLn2High = 0.693359375;  // Nine bits, so its product with n is exact.

  static FUSEWISE_INLINE V expm1_near_zero(V r) {
    return fma(expm1_polynomial(r, Precision{}) * r, r, r);
  }

  // x = n ln 2 + r.
  struct Reduced {
    V shifted;
    V r;
  };

  static FUSEWISE_INLINE Reduced reduce(V x) {
    const V shifted = fma(x, V(kLog2E), V(kRoundingShift));
    const V n = shifted - V(kRoundingShift);
    return {shifted, fma(n, V(kLn2High - kLn2), fma(n, V(-kLn2High), x))};
  }

  static FUSEWISE_INLINE SplitExp split_exp(V x) {
    const auto [shifted, r] = reduce(x);
    return {shifted, expm1_near_zero(r)};
  }

  // For p = 1 / (1 + e).
  static FUSEWISE_INLINE Logistic<V> with_complement(V p, V e) {
    return {p, min_number(e * p, V(1))};
  }

  // The same for an exponent of large + small, which rounds to x.
  static FUSEWISE_INLINE SplitExp split_exp(V x, V large, V small) {
    const V shifted = fma(x, V(kLog2E), V(kRoundingShift));
    const V n = shifted - V(kRoundingShift);
    const V r = fma(n, V(-kLn2High), large) + fma(n, V(kLn2High - kLn2), small);
    return {shifted, expm1_near_zero(r)};
  }

  // For x below 88. At the lower bound 2^n comes out as 0.
  static FUSEWISE_INLINE V normal_exp(V x) {
    const auto [shifted, rest] = split_exp(clamp_min(x, V(-88)));
    return (rest + V(1)) * power_of_two(shifted);
  }

  // e^(scale x). The rounding of the exponent grows with |x|, as it would for an x that is off by
  // an ulp. The scale folds into a constant, which must stay finite for x = 0.
  static FUSEWISE_INLINE V quick_exp(V x, V scale = V(1)) {
    return fast_exp2(x * clamp_min(scale * V(kLog2E), V(-3e38)), Precision{});
  }

  // x - n pi/2 for |n| < 2^15. Every part of pi/2 is positive, which keeps the sign of x = -0.
  static FUSEWISE_INLINE V minus_quarter_turns(V x, V n) {
    if constexpr (kHasFma<V>) {
      return minus_multiples(x, n, 0x1.921fb4p0F, 0x1.4442dp-24F, 0x1.84698ap-48F);
    } else {
      // Nine bits a part, so that the products are exact.
      return minus_multiples(x, n, 0x1.92p0F, 0x1.fbp-12F, 0x1.51p-22F, 0x1.0bp-34F,
                             0x1.184698p-44F);
    }
  }

  template <class... Parts>
  static FUSEWISE_INLINE V minus_multiples(V x, V n, Parts... parts) {
    ((x = fma(n, V(-parts), x)), ...);
    return x;
  }

  // sin(x + kQuarterTurns pi/2).
  template <int kQuarterTurns>
  static FUSEWISE_INLINE V sine(V x) {
    using Bits = decltype(to_bits(x));
    const V shifted = fma(x, V(0.6366197723675814), V(kRoundingShift));
    const V r = minus_quarter_turns(x, shifted - V(kRoundingShift));
    const V s = series_square(r);
    const V sin_r = r * fma(sin_polynomial(s, Precision{}), s, V(1));
    const V cos_r = fma(cos_polynomial(s, Precision{}), s, V(1));
    const Bits quadrant = to_bits(shifted) + Bits(kQuarterTurns);
    const V magnitude = select((quadrant & Bits(1)) == Bits(0), sin_r, cos_r);
    const V result = from_bits(to_bits(magnitude) ^ shift_left<30>(quadrant & Bits(2)));
    return patch_large(result, x, 0x1p15F, LibmSine<V, kQuarterTurns>{});
  }
};

}  // namespace fusewise::math
