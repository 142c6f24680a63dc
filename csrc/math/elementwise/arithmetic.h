// The broadcasting operations, with PyTorch's gradients. kReads is described in formulas.h; kPasses
// has a bit for each input whose gradient is the incoming one, which then needs no kernel.
#pragma once

#include "math/common/common.h"

namespace fusewise::math {

struct Add {
  static constexpr unsigned kReads[] = {0, 0};
  static constexpr unsigned kPasses = 0b11;
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    return x[0] + x[1];
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V*, V, V g, V* dx) {
    dx[0] = dx[1] = g;
  }
};

struct Add3 {
  static constexpr unsigned kReads[] = {0, 0, 0};
  static constexpr unsigned kPasses = 0b111;
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    return x[0] + (x[1] + x[2]);
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V*, V, V g, V* dx) {
    dx[0] = dx[1] = dx[2] = g;
  }
};

struct Sub {
  static constexpr unsigned kReads[] = {0, 0};
  static constexpr unsigned kPasses = 0b01;
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    return x[0] - x[1];
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V*, V, V g, V* dx) {
    dx[0] = g;
    dx[1] = -g;
  }
};

struct Mul {
  static constexpr unsigned kReads[] = {0b10, 0b01};
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    return x[0] * x[1];
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V* x, V, V g, V* dx) {
    dx[0] = g * x[1];
    dx[1] = g * x[0];
  }
};

struct Div {
  static constexpr unsigned kReads[] = {0b10, 0b11};
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    return x[0] / x[1];
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V* x, V, V g, V* dx) {
    dx[0] = g / x[1];
    dx[1] = -g * (x[0] / x[1] / x[1]);  // The square of the divisor could overflow.
  }
};

// The gradient goes to the winner, in halves at a tie, and whole to both beside a NaN.
template <bool kLargest>
struct Extremum {
  static constexpr bool kNeverRounds = true;
  static constexpr unsigned kReads[] = {0b11, 0b11};
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V) {
    if constexpr (kLargest) {
      return larger(x[0], x[1]);
    } else {
      return smaller(x[0], x[1]);
    }
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V* x, V, V g, V* dx) {
    const V share = select(x[0] == x[1], g * V(0.5), g);
    dx[kLargest ? 0 : 1] = select(x[0] < x[1], V(0), share);
    dx[kLargest ? 1 : 0] = select(x[0] > x[1], V(0), share);
  }
};

struct Addcmul {
  static constexpr unsigned kReads[] = {0, 0b100, 0b010};
  static constexpr unsigned kPasses = 0b001;
  template <class V>
  static FUSEWISE_INLINE V value(const V* x, V k) {
    return fma(k * x[1], x[2], x[0]);
  }
  template <class V>
  static FUSEWISE_INLINE void gradients(const V* x, V k, V g, V* dx) {
    dx[0] = g;
    dx[1] = g * (x[2] * k);
    dx[2] = g * (x[1] * k);
  }
};

}  // namespace fusewise::math
