// The formulas that the map engines run. Each has
//
//   kArity                          inputs; the first kBiased of them may have a bias added
//   kResults                        results, and so incoming gradients
//   kApproximates                   whether it uses the maths library M
//   kHasMedium                      whether Medium precision makes its backward cheaper
//   kReads[i]                       a bit for each input that the gradient of input i needs
//   forward<M>(x, options, y)       the results
//   backward<M>(x, g, options, dx)  the gradient of every input
#pragma once

#include <type_traits>

#include "math/common/common.h"
#include "math/common/options.h"
#include "math/elementwise/activations.h"
#include "math/elementwise/eager_forms.h"

namespace fusewise::math {

// An intermediate result, rounded if the options ask for that. Only Full precision is close enough
// to eager's own float32 for the rounded results to agree.
template <class M, class V, class S>
FUSEWISE_INLINE V rounded_step(V x, const Options<S>& options) {
  if constexpr (M::kFull) {
    if (options.rounds_steps) return round_to(x, options.step_dtype);
  }
  return x;
}

template <template <class, class> class Activation, bool kTakesBias>
struct Unary {
  static constexpr int kArity = 1;
  static constexpr int kResults = 1;
  static constexpr int kBiased = kTakesBias ? 1 : 0;
  static constexpr bool kIgnoresInput =
      requires { Activation<void, float>::kGradientIgnoresInput; };
  static constexpr bool kNeverRounds = requires { Activation<void, float>::kNeverRounds; };
  static constexpr bool kGradientIsZero = requires { Activation<void, float>::kGradientIsZero; };
  static constexpr bool kApproximates = !kNeverRounds;
  static constexpr bool kHasMedium = requires { Activation<void, float>::kHasMedium; };
  static constexpr unsigned kReads[] = {kIgnoresInput ? 0U : 1U};

  template <class M, class V, class S>
  static FUSEWISE_INLINE V argument(const V* x, const Options<S>& options) {
    if constexpr (kTakesBias) {
      return rounded_step<M>(x[0], options);
    } else {
      return x[0];
    }
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE void forward(const V* x, const Options<S>& options, V* y) {
    y[0] = Activation<M, V>::value(argument<M>(x, options), V(options.parameter));
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, const V* g, const Options<S>& options, V* dx) {
    dx[0] = Activation<M, V>::gradient(argument<M>(x, options), V(options.parameter), g[0]);
  }
};

// act(a) (b + offset), with optional clamps.
template <template <class, class> class Activation>
struct Gated {
  static constexpr int kArity = 2;
  static constexpr int kResults = 1;
  static constexpr int kBiased = 2;
  static constexpr bool kApproximates = !Unary<Activation, true>::kNeverRounds;
  static constexpr bool kHasMedium = Unary<Activation, true>::kHasMedium;
  static constexpr unsigned kReads[] = {0b11, 0b11};

  template <class V>
  struct Factors {
    V argument;  // Of the activation.
    V gate;
    V b;  // Before its clamp and offset.
    V linear;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE V gate(V x, const Options<S>& options) {
    const V parameter(options.parameter);
    if constexpr (M::kFull && requires { EagerForm<Activation>::kExists; }) {
      if (options.rounds_steps) {
        return round_to(EagerForm<Activation>::template value<M>(x, parameter), options.step_dtype);
      }
    }
    return rounded_step<M>(Activation<M, V>::value(x, parameter), options);
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* x, const Options<S>& options) {
    const V limit(options.limit);
    const V b = options.has_bias ? rounded_step<M>(x[1], options) : x[1];
    Factors<V> f{options.has_bias ? rounded_step<M>(x[0], options) : x[0], x[0], b, b};
    if (options.limit_at == Limit::Before) f.argument = clamp_max(f.argument, limit);
    f.gate = gate<M>(f.argument, options);
    if (options.limit_at == Limit::After) f.gate = clamp_max(f.gate, limit);
    if (options.limit_at != Limit::None) f.linear = clamp(f.linear, -limit, limit);
    if (options.has_offset) f.linear = rounded_step<M>(f.linear + V(options.offset), options);
    return f;
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE void forward(const V* x, const Options<S>& options, V* y) {
    const Factors<V> f = factors<M>(x, options);
    y[0] = f.gate * f.linear;
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, const V* g, const Options<S>& options, V* dx) {
    const Factors<V> f = factors<M>(x, options);
    const V grad_gate = rounded_step<M>(g[0] * f.linear, options);
    dx[0] = Activation<M, V>::gradient(f.argument, V(options.parameter), grad_gate);
    dx[1] = g[0] * f.gate;
    if (options.limit_at != Limit::None) {
      const V limit(options.limit);
      const V clamped = options.limit_at == Limit::Before ? f.argument : f.gate;
      dx[0] = select(clamped < limit, dx[0], V(0));
      dx[1] = select(abs(f.b) < limit, dx[1], V(0));
    }
  }
};

// An operation of arithmetic.h.
template <class Operation>
struct Arithmetic : Operation {
  static constexpr int kArity = sizeof(Operation::kReads) / sizeof(unsigned);
  static constexpr int kResults = 1;
  static constexpr int kBiased = 0;
  static constexpr bool kApproximates = false;
  static constexpr bool kHasMedium = false;

  template <class M, class V, class S>
  static FUSEWISE_INLINE void forward(const V* x, const Options<S>& options, V* y) {
    y[0] = Operation::value(x, V(options.parameter));
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, const V* g, const Options<S>& options, V* dx) {
    Operation::gradients(x, V(options.parameter), g[0], dx);
  }
};

// A router's probability sigmoid(x), and its score: that plus a bias.
struct BiasedSigmoid {
  static constexpr int kArity = 2;
  static constexpr int kResults = 2;
  static constexpr int kBiased = 0;
  static constexpr bool kApproximates = true;
  static constexpr bool kHasMedium = false;  // Its incoming gradients are float32.
  static constexpr unsigned kReads[] = {0b01, 0};

  template <class M, class V, class S>
  static FUSEWISE_INLINE void forward(const V* x, const Options<S>&, V* y) {
    y[0] = Sigmoid<M, V>::value(x[0], V(0));
    y[1] = y[0] + x[1];
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE void backward(const V* x, const V* g, const Options<S>&, V* dx) {
    dx[0] = Sigmoid<M, V>::gradient(x[0], V(0), g[0] + g[1]);
    dx[1] = g[1];
  }
};

// A formula as a map from inputs to outputs. Backward's last inputs are the incoming gradients.
template <class F, Direction kDirection>
struct Map {
  static constexpr bool kBackward = kDirection == Direction::Backward;
  static constexpr int kInputs = F::kArity + (kBackward ? F::kResults : 0);
  static constexpr int kOutputs = kBackward ? F::kArity : F::kResults;
  static constexpr int kBiased = F::kBiased;
  // Whether Precision::Short is another computation, and which.
  static constexpr bool kHasShort = kBackward ? F::kHasMedium : F::kApproximates;
  using ShortPrecision = std::conditional_t<kBackward, Medium, Short>;
  static constexpr bool kNeverRounds = !kBackward && requires { requires F::kNeverRounds; };
  // Whether the first two inputs, with their biases and gradients, may lie interleaved.
  static constexpr bool kPairs = kBiased == 2;
  // Whether an input may be broadcast, so that its gradient is a sum.
  static constexpr bool kSums = kBackward && (F::kArity > 1 || kBiased > 0);

  // Calls body(this map). A map that stands for several picks one by its row of the table here.
  template <class Body>
  static FUSEWISE_INLINE void choose(int /*row*/, Body body) {
    body(Map{});
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE void apply(const V* in, V* out, const Options<S>& options) {
    if constexpr (kBackward) {
      F::template backward<M>(in, in + F::kArity, options, out);
    } else {
      F::template forward<M>(in, options, out);
    }
  }
};

}  // namespace fusewise::math
