// Written by tools/fit_polynomials.py. Coefficients run from the constant term up.
#pragma once

#include "math/common/common.h"

namespace fusewise::math {

constexpr double kMillsScale = 0.375;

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

// Phi(-a) = exp(-a^2 / 2) t P(t), t = 1 / (1 + kMillsScale a), on [0.182, 1]; error 1.3e-07.
template <class V>
FUSEWISE_INLINE V mills_polynomial(V x, Medium) {
  return horner(x, 0.149806395F, 0.145997152F, 0.155003637F, -0.0175882522F, 0.269200087F,
                -0.320852637F, 0.140958726F, -0.0225250442F);
}

// Phi(-a) = exp(-a^2 / 2) t P(t), t = 1 / (1 + kMillsScale a), on [0.182, 1]; error 1.6e-08.
template <class V>
FUSEWISE_INLINE V mills_polynomial(V x, Full) {
  return horner(x, 0.149588972F, 0.149970204F, 0.124514595F, 0.111926213F, -0.0678180531F,
                0.238348186F, -0.452571422F, 0.367049217F, -0.143754169F, 0.0227462556F);
}

// log2 Phi(-a) = -1 + a P(a), on [0, 12]; error 1.3e-04.
template <class V>
FUSEWISE_INLINE V normal_tail_polynomial(V x, Short) {
  return horner(x, -1.14966726F, -0.462634474F, -0.0502830856F, 0.00702070026F, -0.000627980917F,
                3.14854587e-05F, -6.64962329e-07F);
}

}  // namespace fusewise::math
