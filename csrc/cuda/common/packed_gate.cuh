// A gate of kCount 16-bit elements, which come and go in words of two.
#pragma once

#include "cuda/common/precision.cuh"

#include "cuda/common/any_activation.cuh"
#include "cuda/gemm/gate_gemm.h"

namespace fusewise::cuda {

template <DType kType, Direction kDirection, int kCount>
class PackedGate {
 public:
  using Words = uint32_t[kCount / 2];

  FUSEWISE_INLINE explicit PackedGate(const GateOperands& args) : args_(args) {}

  // The inputs are gate, up and, in backward, the product's gradient.
  FUSEWISE_INLINE void evaluate(const Words* in, Words& product, Words* grads) const {
    using Set = ActivationSet<Family::Gated, true, Direction::Forward>;
    Set::Map::choose(args_.activation, [&]<class F>(math::Map<F, Direction::Forward>) {
      const auto apply_all = [&]<GateForm kForm>() {
        apply<math::Map<F, Direction::Forward>, kForm>(in, &product);
        if constexpr (kDirection == Direction::Backward) {
          apply<math::Map<F, kDirection>, kForm>(in, grads);
        }
      };
      switch (args_.form) {
        using enum GateForm;
        case Plain:
          return apply_all.template operator()<Plain>();
        case Biased:
          return apply_all.template operator()<Biased>();
        case Clamped:
          return apply_all.template operator()<Clamped>();
        case Rounded:
          return apply_all.template operator()<Rounded>();
      }
      __builtin_unreachable();
    });
  }

 private:
  // What the form fixes becomes a constant. In an epilogue, a branch for each element would take
  // 1.45 times as long, since no other warp runs while this one waits for a result.
  template <GateForm kForm>
  FUSEWISE_INLINE Options<float> options_of() const {
    Options<float> options = args_.options;
    options.rounds_steps = kForm == GateForm::Rounded;
    options.has_bias = false;
    options.step_dtype = kType;
    if (kForm == GateForm::Biased) options.has_offset = false;
    if (kForm == GateForm::Biased || kForm == GateForm::Plain) options.limit_at = Limit::None;
    if (kForm == GateForm::Clamped && options.limit_at != Limit::Before) {
      options.limit_at = Limit::After;
    }
    return options;
  }

  // In the precision that the map kernels choose.
  template <class Map, GateForm kForm>
  FUSEWISE_INLINE void apply(const Words* in, Words* out) const {
    using M =
        math::Approximate<float, std::conditional_t<Map::kHasShort && kForm != GateForm::Rounded,
                                                    typename Map::ShortPrecision, math::Full>>;
    const Options<float> options = options_of<kForm>();
    FUSEWISE_UNROLL(word, kCount / 2) {
      float y[2][Map::kOutputs];
      FUSEWISE_UNROLL(i, 2) {
        float x[Map::kInputs];
        FUSEWISE_UNROLL(n, Map::kInputs) x[n] = element<kType>(in[n], 2 * word + i);
        if constexpr (kForm == GateForm::Biased) {
          x[0] += x[1];
          x[1] = 1;
        }
        Map::template apply<M>(x, y[i], options);
      }
      FUSEWISE_UNROLL(m, Map::kOutputs) out[m][word] = pack_pair<kType>(y[0][m], y[1][m]);
    }
  }

  const GateOperands& args_;
};

}  // namespace fusewise::cuda
