// The stages that the quantising pipelines put before and after a formula.
#pragma once

#include "cuda/common/stages.cuh"

#include <cuda_fp8.h>

#include "cuda/common/any_activation.cuh"
#include "cuda/common/row_fragment.cuh"
#include "math/quantise/quantise.h"

namespace fusewise::cuda {

// The kernel's operands that follow the inputs and their biases.
template <int kInputs>
struct QuantOperands {
  static constexpr int kOutputOperand = 2 * kInputs;
  static constexpr int kColumnScaleOperand = kOutputOperand + 1;
  static constexpr int kScaleOperand = kColumnScaleOperand + kInputs;
  static constexpr int kRowScaleOperand = kScaleOperand + 1;
  static constexpr int kShiftOperand = kScaleOperand + 2;
  static constexpr int kSmoothOperand = kScaleOperand + 3;
  static constexpr int kOperands = kSmoothOperand + 1;
};

template <int kInputs>
struct QuantArguments {
  RowWalk<QuantOperands<kInputs>::kOperands> walk;
  bool dequantises;  // The input is int32, though its operand says float32.
  bool finds_scales;
  bool keeps_row;       // In shared memory.
  uint32_t rows_ahead;  // How far ahead to prefetch; UINT32_MAX for not at all.
  int lanes;
  IntDivider fragments;  // How many cover a row.
  QuantOptions options;
};

// The quantising kernels are bound by instructions, not by bandwidth, so the commonest calls have a
// fast path: dense 16-bit inputs, no bias, limit, offset, shift or smooth, and a row that fits
// shared memory. A thread takes a MultiRowFragment of kFragmentRows rows, or a RowFragment if 0.
template <int kInputs, int kVariant, bool kFastPath, int kFragmentRows = 0>
class QuantStages : public QuantOperands<kInputs> {
  using Map = typename ActivationSet<kInputs == 1 ? Family::Unary : Family::Gated, /*kActs=*/true,
                                     Direction::Forward>::Map;

 public:
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  static constexpr int kShares =
      kStorage == Storage::Any64 ? 1 : tuning::quant_shares(kInputs, kFastPath);
  using Layout = QuantOperands<kInputs>;
  using Layout::kOutputOperand, Layout::kColumnScaleOperand, Layout::kScaleOperand,
      Layout::kRowScaleOperand, Layout::kShiftOperand, Layout::kSmoothOperand, Layout::kOperands;

  using S = Scalar<kStorage>;
  using Fragment = std::conditional_t<kFragmentRows == 0, RowFragment<kOperands, kWidth, kShares>,
                                      MultiRowFragment<kOperands, kWidth, kFragmentRows>>;
  static constexpr int kCount = Fragment::kCount;

  FUSEWISE_INLINE QuantStages(const QuantArguments<kInputs>& args, uint32_t row)
      : args_(args), start_(args.walk, row) {}

  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE void prefetch_inputs(const Fragment& fragment, uint32_t rows_ahead = 0) const {
    FUSEWISE_UNROLL(n, kLoads) {
      FUSEWISE_UNROLL(u, Fragment::kPacks) {
        if (kWidth > 1 && operand(n).form >= Form::Dense) {
          prefetch(fragment.address(start_, n, u) +
                   rows_ahead * args_.walk.map.offset_calc.outer_stride[n]);
        }
      }
    }
  }

  FUSEWISE_INLINE float& scale(int64_t group) const {
    return *reinterpret_cast<float*>(start_.at(args_.walk, kScaleOperand, group));
  }

  FUSEWISE_INLINE void evaluate(const Fragment& fragment, S (&z)[1][kCount]) const {
    Dequantiser dequantiser;
    if (dequantises()) request_scales(fragment, dequantiser);
    S in[kInputs][kCount];
    MapStages::load(
        args_.walk.map, [&](int p, int u) { return fragment.address(start_, p, u); },
        [&](int input, S* values) {
          if (dequantises()) dequantise(fragment, dequantiser, input, values);
        },
        in);
    const auto& map = args_.walk.map;
    Map::choose(map.activation, [&]<class Chosen>(Chosen) {
      Options<S> options = in_precision<kStorage>(map.options32, map.options64);
      if constexpr (kFastPath) options = {.parameter = options.parameter};
      options.rounds_steps = false;
      MapStages::template apply<Chosen, typename FullMath<kStorage>::Cheaper>(options, in, z);
    });
  }

  using Vector = VectorTile<kStorage, kWidth, Fragment::kColumnPacks>;

  // What scaled_act needs after the activation.
  struct Epilogue {
    float scale;
    Vector shift;
    Vector smooth;
  };

  // Before evaluate(), so that these loads overlap with its own.
  FUSEWISE_INLINE void request(const Fragment& fragment, Epilogue& epilogue) const {
    epilogue.scale =
        !args_.finds_scales && is_quantised(operand(kOutputOperand).dtype) ? scale(0) : 1;
    epilogue.shift.request(operand(kShiftOperand), packs_of(fragment, kShiftOperand));
    epilogue.smooth.request(operand(kSmoothOperand), packs_of(fragment, kSmoothOperand));
  }

  FUSEWISE_INLINE void store_with_scale(const Fragment& fragment, Epilogue& epilogue, S* z) const {
    S vector[Vector::kCount];
    if (!kFastPath && operand(kShiftOperand).form != Form::Absent) {
      epilogue.shift.read(operand(kShiftOperand), packs_of(fragment, kShiftOperand), vector);
      FUSEWISE_UNROLL(i, kCount) z[i] += vector[i % Vector::kCount];
    }
    if (!kFastPath && operand(kSmoothOperand).form != Form::Absent) {
      epilogue.smooth.read(operand(kSmoothOperand), packs_of(fragment, kSmoothOperand), vector);
      FUSEWISE_UNROLL(i, kCount) z[i] *= vector[i % Vector::kCount];
    }
    if (!is_quantised(operand(kOutputOperand).dtype)) return store_floats(fragment, z);
    if (__builtin_expect(fabsf(epilogue.scale) < math::kTinyScale, 0)) {
      epilogue.scale *= math::kTinyScaleFactor;
      FUSEWISE_UNROLL(i, kCount) z[i] *= math::kTinyScaleFactor;
    }
    const float inverse = 1 / epilogue.scale;
    float q[kCount];
    FUSEWISE_UNROLL(i, kCount) q[i] = float(z[i]) * inverse;
    store_bytes(fragment, q);
  }

  // The largest |z| in the thread's share s, or NaN if any is NaN.
  static FUSEWISE_INLINE float largest_magnitude(const Fragment& fragment, const S* z, int s) {
    float amax = 0;
    FUSEWISE_UNROLL(j, Fragment::kPacksInShare) {
      const int u = s * Fragment::kPacksInShare + j;
      float of_pack = amax;
      FUSEWISE_UNROLL(i, kWidth) of_pack = math::larger(fabsf(float(z[u * kWidth + i])), of_pack);
      amax = fragment.inside(u) ? of_pack : amax;
    }
    return amax;
  }

  FUSEWISE_INLINE void store_floats(const Fragment& fragment, const S* z) const {
    Tile<any_dtype(kStorage), kWidth, Fragment::kPacks>::store(
        operand(kOutputOperand).dtype, packs_of(fragment, kOutputOperand),
        [&](int u) { return fragment.inside(u); }, z);
  }

  FUSEWISE_INLINE void store_bytes(const Fragment& fragment, const float (&q)[kCount]) const {
    uint32_t pairs[kCount / 2];  // Two bytes each, in the low half.
    const DType dtype = operand(kOutputOperand).dtype;
    if (dtype == DType::E4M3) {
      FUSEWISE_UNROLL(i, kCount / 2) {
        pairs[i] = __nv_cvt_float2_to_fp8x2({q[2 * i], q[2 * i + 1]}, __NV_SATFINITE, __NV_E4M3);
      }
    } else if (dtype == DType::E5M2) {
      FUSEWISE_UNROLL(i, kCount / 2) {
        pairs[i] = __nv_cvt_float2_to_fp8x2({q[2 * i], q[2 * i + 1]}, __NV_SATFINITE, __NV_E5M2);
      }
    } else {
      to_int8(q, pairs);
    }
    FUSEWISE_UNROLL(u, Fragment::kPacks) {
      const uint32_t* const own = pairs + u * kWidth / 2;
      uint32_t words[2] = {kWidth == 1 ? own[0] >> (u % 2 * 8) : own[0]};
      FUSEWISE_UNROLL(w, kWidth / 4) words[w] = __byte_perm(own[2 * w], own[2 * w + 1], 0x5410);
      if (fragment.inside(u))
        store_words<kWidth>(fragment.address(start_, kOutputOperand, u), words);
    }
  }

 private:
  using MapStages = Stages<Map, kVariant, Fragment::kPacks, kFastPath, Fragment::kColumnPacks>;

  // An interleaved pair loads as one.
  static constexpr int kLoads = kVariants[kVariant].paired ? 1 : kInputs;
  static constexpr int kRows = Fragment::kPacks / Fragment::kColumnPacks;
  using ColumnScales = VectorTile<kStorage, kWidth * kInputs / kLoads, Fragment::kColumnPacks>;

  struct Dequantiser {
    ColumnScales columns[kLoads];
    float rows[kRows];
  };

  FUSEWISE_INLINE auto packs_of(const Fragment& fragment, int p) const {
    return [this, &fragment, p](int u) { return fragment.address(start_, p, u); };
  }

  FUSEWISE_INLINE bool dequantises() const {
    return kStorage == Storage::Any32 && args_.dequantises;
  }

  FUSEWISE_INLINE void request_scales(const Fragment& fragment, Dequantiser& scales) const {
    FUSEWISE_UNROLL(n, kLoads) {
      const int p = kColumnScaleOperand + n;
      scales.columns[n].request(operand(p), packs_of(fragment, p));
    }
    FUSEWISE_UNROLL(r, kRows) {
      const char* const scale = fragment.address(start_, kRowScaleOperand, r);
      const bool given = operand(kRowScaleOperand).form != Form::Absent;
      scales.rows[r] = given ? *reinterpret_cast<const float*>(scale) : 1;
    }
  }

  FUSEWISE_INLINE void dequantise(const Fragment& fragment, Dequantiser& scales, int input,
                                  S* values) const {
    constexpr int kColumns = ColumnScales::kCount;
    const int p = kColumnScaleOperand + input;
    S columns[kColumns];
    scales.columns[input].read(operand(p), packs_of(fragment, p), columns);
    FUSEWISE_UNROLL(i, kRows * kColumns) {
      values[i] =
          float(__float_as_int(values[i])) * columns[i % kColumns] * scales.rows[i / kColumns];
    }
  }

  FUSEWISE_INLINE void to_int8(const float* q, uint32_t* pairs) const {
    float bounded[kCount];
    FUSEWISE_UNROLL(i, kCount) {
      bounded[i] = math::clamp(q[i], args_.options.qmin, args_.options.qmax);
    }
    if (args_.options.rounds_away) {
      FUSEWISE_UNROLL(i, kCount) bounded[i] = math::ties_moved_away(bounded[i]);
    }
    // The conversion rounds to even, and turns NaN into 0.
    FUSEWISE_UNROLL(i, kCount / 2) {
      pairs[i] =
          __byte_perm(__float2int_rn(bounded[2 * i]), __float2int_rn(bounded[2 * i + 1]), 0x40);
    }
  }

  const QuantArguments<kInputs>& args_;
  RowStart<kOperands> start_;
};

}  // namespace fusewise::cuda
