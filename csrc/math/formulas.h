// The formulas that the map engines run. Each has
//
//   kArity                          inputs; the first kBiased of them may have a bias added
//   kApproximates                   whether it uses the maths library M
//   kReads[i]                       a bit for each input that the gradient of input i needs
//   forward<M>(x, options)          the result
//   backward<M>(x, g, options, dx)  the gradient of every input
#pragma once

#include "math/common.h"
#include "math/options.h"

namespace fusewise::math {

template <template <class, class> class Activation, bool kTakesBias>
struct Unary {
  static constexpr int kArity = 1;
  static constexpr int kBiased = kTakesBias ? 1 : 0;
  static constexpr bool kApproximates = true;
  static constexpr bool kIgnoresInput = requires { Activation<void, float>::kGradientIgnoresInput; };
  static constexpr unsigned kReads[] = {kIgnoresInput ? 0U : 1U};

  template <class M, class V, class S>
  static FUSEWISE_INLINE V forward(const V* x, const Options<S>& options) {
    return Activation<M, V>::value(x[0], V(options.parameter));
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, V g, const Options<S>& options, V* dx) {
    dx[0] = Activation<M, V>::gradient(x[0], V(options.parameter), g);
  }
};

// act(a) (b + offset), with optional clamps.
template <template <class, class> class Activation>
struct Gated {
  static constexpr int kArity = 2;
  static constexpr int kBiased = 2;
  static constexpr bool kApproximates = true;
  static constexpr unsigned kReads[] = {0b11, 0b11};

  template <class V>
  struct Factors {
    V argument;  // Of the activation.
    V gate;
    V linear;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* x, const Options<S>& options) {
    const V limit(options.limit);
    Factors<V> f{x[0], x[0], x[1]};
    if (options.limit_at == Limit::Before) f.argument = at_most(f.argument, limit);
    f.gate = Activation<M, V>::value(f.argument, V(options.parameter));
    if (options.limit_at == Limit::After) f.gate = at_most(f.gate, limit);
    if (options.limit_at != Limit::None) f.linear = clamp(f.linear, -limit, limit);
    if (options.has_offset) f.linear = f.linear + V(options.offset);
    return f;
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE V forward(const V* x, const Options<S>& options) {
    const Factors<V> f = factors<M>(x, options);
    return f.gate * f.linear;
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, V g, const Options<S>& options, V* dx) {
    const Factors<V> f = factors<M>(x, options);
    dx[0] = Activation<M, V>::gradient(f.argument, V(options.parameter), g * f.linear);
    dx[1] = g * f.gate;
    if (options.limit_at != Limit::None) {
      const V limit(options.limit);
      const V clamped = options.limit_at == Limit::Before ? f.argument : f.gate;
      dx[0] = select(clamped < limit, dx[0], V(0));
      dx[1] = select(abs(x[1]) < limit, dx[1], V(0));
    }
  }
};

// An operation of arithmetic.h.
template <class Operation>
struct Arithmetic : Operation {
  static constexpr int kArity = sizeof(Operation::kReads) / sizeof(unsigned);
  static constexpr int kBiased = 0;
  static constexpr bool kApproximates = false;

  template <class M, class V, class S>
  static FUSEWISE_INLINE V forward(const V* x, const Options<S>& options) {
    return Operation::value(x, V(options.parameter));
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, V g, const Options<S>& options, V* dx) {
    Operation::gradients(x, V(options.parameter), g, dx);
  }
};

// A formula as a map from inputs to outputs. Backward's last input is the incoming gradient.
template <class F, Direction kDirection>
struct Map {
  static constexpr bool kBackward = kDirection == Direction::Backward;
  static constexpr int kInputs = F::kArity + (kBackward ? 1 : 0);
  static constexpr int kOutputs = kBackward ? F::kArity : 1;
  static constexpr int kBiased = F::kBiased;
  // Whether Precision::Short is another computation. A derivative's zeros need the full one.
  static constexpr bool kHasShort = F::kApproximates && !kBackward;
  // Whether the first two inputs, with their biases and gradients, may lie interleaved.
  static constexpr bool kPairs = kBiased == 2;
  // Whether an input may be broadcast, so that its gradient is a sum.
  static constexpr bool kSums = kBackward && (F::kArity > 1 || kBiased > 0);

  template <class M, class V, class S>
  static FUSEWISE_INLINE void apply(const V* in, V* out, const Options<S>& options) {
    if constexpr (kBackward) {
      F::template backward<M>(in, in[F::kArity], options, out);
    } else {
      out[0] = F::template forward<M>(in, options);
    }
  }
};

}  // namespace fusewise::math
