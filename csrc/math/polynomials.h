// Written by tools/fit_polynomials.py. Coefficients run from the constant term up.
#pragma once

#include "math/common.h"

namespace fusewise::math {

constexpr double kMillsScale = 0.3125;

// 2^x = 1 + x P(x), on [0, 1]; error 8.6e-05.
template <class V>
FUSEWISE_INLINE V exp2_polynomial(V x, Short) {
  return horner(x, 0.695116758F, 0.227644995F, 0.0770670399F);
}

// 2^x = 1 + x P(x), on [0, 1]; error 9.4e-08.
template <class V>
FUSEWISE_INLINE V exp2_polynomial(V x, Full) {
  return horner(x, 0.693151295F, 0.240164444F, 0.0557999127F, 0.00901703071F, 0.00186713005F);
}

// expm1(x) = x + x^2 P(x), on [-0.35, 0.35]; error 2.1e-05.
template <class V>
FUSEWISE_INLINE V expm1_polynomial(V x, Short) {
  return horner(x, 0.500017166F, 0.167512774F, 0.0416088998F);
}

// expm1(x) = x + x^2 P(x), on [-0.35, 0.35]; error 1.8e-08.
template <class V>
FUSEWISE_INLINE V expm1_polynomial(V x, Full) {
  return horner(x, 0.49999997F, 0.16666539F, 0.0416672193F, 0.00836717337F, 0.00138823967F);
}

// log1p(x) = x + x^2 P(x), on [-0.333, 0.333]; error 5.1e-05.
template <class V>
FUSEWISE_INLINE V log_polynomial(V x, Short) {
  return horner(x, -0.499301255F, 0.332431167F, -0.27507636F, 0.22477524F);
}

// log1p(x) = x + x^2 P(x), on [-0.333, 0.333]; error 3.2e-08.
template <class V>
FUSEWISE_INLINE V log_polynomial(V x, Full) {
  return horner(x, -0.499999374F, 0.333331972F, -0.250078201F, 0.200111687F, -0.164159611F,
                0.139958069F, -0.153885394F, 0.140263602F);
}

// log1p(x) = x + x^2 P(x), on [0, 1]; error 6.7e-05.
template <class V>
FUSEWISE_INLINE V log1p_polynomial(V x, Short) {
  return horner(x, -0.497774482F, 0.309224725F, -0.161363021F, 0.0431062505F);
}

// log1p(x) = x + x^2 P(x), on [0, 1]; error 3.7e-08.
template <class V>
FUSEWISE_INLINE V log1p_polynomial(V x, Full) {
  return horner(x, -0.499996483F, 0.33321324F, -0.248571634F, 0.191536546F, -0.137538031F,
                0.079204537F, -0.0300657954F, 0.00536482502F);
}

// tanh(x) = x (1 + s P(s)), s = x^2, on [0, 0.562]; error 1.3e-05.
template <class V>
FUSEWISE_INLINE V tanh_polynomial(V x, Short) {
  return horner(x, -0.332861155F, 0.128022477F, -0.0360634401F);
}

// tanh(x) = x (1 + s P(s)), s = x^2, on [0, 0.562]; error 7.7e-09.
template <class V>
FUSEWISE_INLINE V tanh_polynomial(V x, Full) {
  return horner(x, -0.333333164F, 0.133326948F, -0.0538927242F, 0.0214520339F, -0.00765725551F,
                0.00173693581F);
}

// sin(x) = x (1 + s P(s)), s = x^2, on [0, 0.624]; error 1.9e-06.
template <class V>
FUSEWISE_INLINE V sin_polynomial(V x, Short) {
  return horner(x, -0.166633129F, 0.00816128775F);
}

// sin(x) = x (1 + s P(s)), s = x^2, on [0, 0.624]; error 6.6e-09.
template <class V>
FUSEWISE_INLINE V sin_polynomial(V x, Full) {
  return horner(x, -0.166666538F, 0.00833213329F, -0.000195114582F);
}

// cos(x) = 1 + s P(s), s = x^2, on [0, 0.624]; error 1.5e-05.
template <class V>
FUSEWISE_INLINE V cos_polynomial(V x, Short) {
  return horner(x, -0.499754727F, 0.0404440276F);
}

// cos(x) = 1 + s P(s), s = x^2, on [0, 0.624]; error 2.3e-09.
template <class V>
FUSEWISE_INLINE V cos_polynomial(V x, Full) {
  return horner(x, -0.5F, 0.0416666195F, -0.00138866284F, 2.43785998e-05F);
}

// Phi(-a) = exp(-a^2 / 2) t (1/2 + u P(u)), t = 1 / (1 + kMillsScale a), u = 1 - t, on [0, 0.8];
// error 1.0e-07.
template <class V>
FUSEWISE_INLINE V mills_polynomial(V x, Full) {
  return horner(x, -0.776620269F, 0.506948888F, -0.00957718212F, -0.109963454F, -0.0542839915F,
                0.0986791998F, -0.030440148F);
}

// Phi(x) = 1/2 + x P(s), s = x^2, on [0, 1.56]; error 1.4e-07.
template <class V>
FUSEWISE_INLINE V normal_centre_polynomial(V x, Full) {
  return horner(x, 0.398942232F, -0.0664897785F, 0.00997082237F, -0.00118178292F, 0.000109763438F,
                -6.51857181e-06F);
}

// log2 Phi(-a) = -1 + a P(a), on [0, 12]; error 1.3e-04.
template <class V>
FUSEWISE_INLINE V normal_tail_polynomial(V x, Short) {
  return horner(x, -1.14966726F, -0.462634474F, -0.0502830856F, 0.00702070026F, -0.000627980917F,
                3.14854587e-05F, -6.64962329e-07F);
}

}  // namespace fusewise::math
