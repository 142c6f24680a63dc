// The stages that the quantising pipelines put before and after a formula.
#pragma once

#include "cuda/stages.cuh"

#include <cuda_fp8.h>

#include "cuda/span.cuh"
#include "math/quantise.h"
#include "math/table.h"

namespace fusewise::cuda {

// After the inputs and their biases.
template <int kInputs>
struct QuantPorts {
  static constexpr int kOutputPort = 2 * kInputs;
  static constexpr int kColumnScalePort = kOutputPort + 1;
  static constexpr int kScalePort = kColumnScalePort + kInputs;
  static constexpr int kRowScalePort = kScalePort + 1;
  static constexpr int kShiftPort = kScalePort + 2;
  static constexpr int kSmoothPort = kScalePort + 3;
  static constexpr int kPorts = kSmoothPort + 1;
};

struct QuantArguments {
  RowWalk walk;
  int act;           // A row for which first_act_like() gives itself.
  bool dequantises;  // The input is int32, though its port says float32.
  bool finds_scales;
  bool keeps_row;       // In shared memory.
  uint32_t rows_ahead;  // To prefetch; more than there are, if rows are not evenly spaced.
  int lanes;
  Divisor spans;  // How many cover a row; for stripes, its packs.
  QuantOptions options;
};

template <int kRow>
constexpr bool kLeadsActs = (kActivations[kRow].uses & kAct) != 0 && first_act_like(kRow) == kRow;

// A plain call has dense 16-bit inputs, no bias, limit, offset, shift or smooth, and a row that
// shared memory can keep. These kernels are short of instructions, not of bandwidth, so it has its
// own. A thread takes a stripe of kStripeRows rows, or without them a span.
template <int kInputs, int kVariant, bool kPlain, int kStripeRows = 0>
class QuantStages : public QuantPorts<kInputs> {
  template <template <class, class> class Activation>
  using MapOf = math::Map<
      std::conditional_t<kInputs == 1, math::Unary<Activation, true>, math::Gated<Activation>>,
      Direction::Forward>;

 public:
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  static constexpr int kShares =
      kStorage == Storage::Any64 ? 1 : tuning::quant_shares(kInputs, kPlain);
  using Layout = QuantPorts<kInputs>;
  using Layout::kOutputPort, Layout::kColumnScalePort, Layout::kScalePort, Layout::kRowScalePort,
      Layout::kShiftPort, Layout::kSmoothPort, Layout::kPorts;

  using S = Scalar<kStorage>;
  using Part =
      std::conditional_t<kStripeRows == 0, Span<kWidth, kShares>, Stripe<kWidth, kStripeRows>>;
  static constexpr int kCount = Part::kCount;

  FUSEWISE_INLINE QuantStages(const QuantArguments& args, uint32_t row)
      : args_(args), start_(args.walk, row) {}

  FUSEWISE_INLINE const Port& port(int p) const { return args_.walk.map.port[p]; }

  FUSEWISE_INLINE void prefetch_inputs(const Part& span, uint32_t rows_ahead = 0) const {
    FUSEWISE_UNROLL(n, kLoads) {
      FUSEWISE_UNROLL(u, Part::kPacks) {
        if (kWidth > 1 && port(n).form >= Form::Dense) {
          prefetch(span.address(start_, n, u) +
                   rows_ahead * args_.walk.map.indexer.outer_stride[n]);
        }
      }
    }
  }

  FUSEWISE_INLINE float& scale(int64_t group) const {
    return *reinterpret_cast<float*>(start_.at(args_.walk, kScalePort, group));
  }

  // One kernel serves every activation: a branch costs less than a library ten times the size.
  FUSEWISE_INLINE void evaluate(const Part& span, S (&z)[1][kCount]) const {
    Dequantiser dequantiser;
    if (dequantises()) request_scales(span, dequantiser);
    S in[kInputs][kCount];
    StagesOf<math::Identity>::load(
        args_.walk.map, [&](int p, int u) { return span.address(start_, p, u); },
        [&](int input, S* values) {
          if (dequantises()) dequantise(span, dequantiser, input, values);
        },
        in);
#define FUSEWISE_CASE(name, Functor, ...)                                          \
  if constexpr (kLeadsActs<int(ActivationRow::name)>) {                            \
    if (args_.act == int(ActivationRow::name)) return apply<math::Functor>(in, z); \
  }
    FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
    __builtin_unreachable();
  }

  using Vector = VectorTile<kStorage, kWidth, Part::kColumnPacks>;

  // What scaled_act needs after the activation.
  struct Epilogue {
    float scale;
    Vector shift;
    Vector smooth;
  };

  // Before evaluate(), so that these loads overlap with its own.
  FUSEWISE_INLINE void request(const Part& span, Epilogue& epilogue) const {
    epilogue.scale = !args_.finds_scales && is_quantised(port(kOutputPort).dtype) ? scale(0) : 1;
    epilogue.shift.request(port(kShiftPort), packs_of(span, kShiftPort));
    epilogue.smooth.request(port(kSmoothPort), packs_of(span, kSmoothPort));
  }

  FUSEWISE_INLINE void store_with_scale(const Part& span, Epilogue& epilogue, S* z) const {
    S vector[Vector::kCount];
    if (!kPlain && port(kShiftPort).form != Form::Absent) {
      epilogue.shift.read(port(kShiftPort), packs_of(span, kShiftPort), vector);
      FUSEWISE_UNROLL(i, kCount) z[i] += vector[i % Vector::kCount];
    }
    if (!kPlain && port(kSmoothPort).form != Form::Absent) {
      epilogue.smooth.read(port(kSmoothPort), packs_of(span, kSmoothPort), vector);
      FUSEWISE_UNROLL(i, kCount) z[i] *= vector[i % Vector::kCount];
    }
    if (!is_quantised(port(kOutputPort).dtype)) return store_floats(span, z);
    const float inverse = 1 / epilogue.scale;
    float q[kCount];
    FUSEWISE_UNROLL(i, kCount) q[i] = float(z[i]) * inverse;
    store_bytes(span, q);
  }

  // Of share s; NaN wins.
  static FUSEWISE_INLINE float largest_magnitude(const Part& span, const S* z, int s) {
    float amax = 0;
    FUSEWISE_UNROLL(j, Part::kPacksInShare) {
      const int u = s * Part::kPacksInShare + j;
      float of_pack = amax;
      FUSEWISE_UNROLL(i, kWidth) of_pack = math::larger(fabsf(float(z[u * kWidth + i])), of_pack);
      amax = span.inside(u) ? of_pack : amax;
    }
    return amax;
  }

  FUSEWISE_INLINE void store_floats(const Part& span, const S* z) const {
    Tile<any_dtype(kStorage), kWidth, Part::kPacks>::store(
        port(kOutputPort).dtype, packs_of(span, kOutputPort), [&](int u) { return span.inside(u); },
        z);
  }

  FUSEWISE_INLINE void store_bytes(const Part& span, const float (&q)[kCount]) const {
    uint32_t pairs[kCount / 2];  // Two bytes each, in the low half.
    const DType dtype = port(kOutputPort).dtype;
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
    FUSEWISE_UNROLL(u, Part::kPacks) {
      const uint32_t* const own = pairs + u * kWidth / 2;
      uint32_t words[2] = {kWidth == 1 ? own[0] >> (u % 2 * 8) : own[0]};
      FUSEWISE_UNROLL(w, kWidth / 4) words[w] = __byte_perm(own[2 * w], own[2 * w + 1], 0x5410);
      if (span.inside(u)) store_words<kWidth>(span.address(start_, kOutputPort, u), words);
    }
  }

 private:
  template <template <class, class> class Activation>
  using StagesOf = Stages<MapOf<Activation>, kVariant, Part::kPacks, kPlain, Part::kColumnPacks>;

  // An interleaved pair loads as one.
  static constexpr int kLoads = kVariants[kVariant].paired ? 1 : kInputs;
  static constexpr int kRows = Part::kPacks / Part::kColumnPacks;
  using ColumnScales = VectorTile<kStorage, kWidth * kInputs / kLoads, Part::kColumnPacks>;

  struct Dequantiser {
    ColumnScales columns[kLoads];
    float rows[kRows];
  };

  FUSEWISE_INLINE auto packs_of(const Part& span, int p) const {
    return [this, &span, p](int u) { return span.address(start_, p, u); };
  }

  FUSEWISE_INLINE bool dequantises() const {
    return kStorage == Storage::Any32 && args_.dequantises;
  }

  FUSEWISE_INLINE void request_scales(const Part& span, Dequantiser& scales) const {
    FUSEWISE_UNROLL(n, kLoads) {
      const int p = kColumnScalePort + n;
      scales.columns[n].request(port(p), packs_of(span, p));
    }
    FUSEWISE_UNROLL(r, kRows) {
      const char* const scale = span.address(start_, kRowScalePort, r);
      const bool given = port(kRowScalePort).form != Form::Absent;
      scales.rows[r] = given ? *reinterpret_cast<const float*>(scale) : 1;
    }
  }

  FUSEWISE_INLINE void dequantise(const Part& span, Dequantiser& scales, int input,
                                  S* values) const {
    constexpr int kColumns = ColumnScales::kCount;
    const int p = kColumnScalePort + input;
    S columns[kColumns];
    scales.columns[input].read(port(p), packs_of(span, p), columns);
    FUSEWISE_UNROLL(i, kRows * kColumns) {
      values[i] =
          float(__float_as_int(values[i])) * columns[i % kColumns] * scales.rows[i / kColumns];
    }
  }

  template <template <class, class> class Activation>
  FUSEWISE_INLINE void apply(const S (&in)[kInputs][kCount], S (&z)[1][kCount]) const {
    const MapArguments& map = args_.walk.map;
    Options<S> options = in_precision<kStorage>(map.options32, map.options64);
    if constexpr (kPlain) options = {.parameter = options.parameter};
    StagesOf<Activation>::template apply<FullMath<kStorage>>(options, in, z);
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

  const QuantArguments& args_;
  RowStart<kPorts> start_;
};

}  // namespace fusewise::cuda
