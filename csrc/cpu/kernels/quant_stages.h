// The stages that the quantising pipelines put before and after a map kernel. They meet it in a
// buffer that stays in cache.
#pragma once

#include "cpu/simd/lanes.h"
#include "math/quantise/quantise.h"

namespace fusewise::cpu::FUSEWISE_ISA {

// Output = the int32 input times its column and row scales.
class Dequantise {
 public:
  static void run(const Block& block) {
    Dequantise stage(block);
    const bool whole = stage.x_.stride == sizeof(int32_t) && stage.column_scale_.takes_whole() &&
                       stage.row_scale_.takes_whole() && stage.output_.takes_whole();
    for (int64_t row = 0; row < block.rows; ++row) {
      stage.column_scale_.begin_reading_row();
      stage.row_scale_.begin_reading_row();
      FUSEWISE_FOR_VECTORS(FloatLanes, 0, block.columns, whole, stage.step);
      stage.x_.data += stage.x_.row_stride;
      stage.column_scale_.next_row();
      stage.row_scale_.next_row();
      stage.output_.next_row();
    }
  }

 private:
  FUSEWISE_INLINE explicit Dequantise(const Block& block)
      : x_(block.operand[slot::kInput]),
        column_scale_(block.operand[slot::kColumnScale]),
        row_scale_(block.operand[slot::kRowScale]),
        output_(block.operand[slot::kOutput]) {}

  template <bool kWhole>
  FUSEWISE_INLINE void step(int64_t first, int64_t count) const {
    // Loaded as float32, the bits pass through unchanged.
    const Vec bits =
        kWhole ? FloatLanes::load(x_.data, DType::Float32, first)
               : FloatLanes::gather(x_.data + first * x_.stride, DType::Float32, x_.stride, count);
    const Vec scaled = to_float(to_bits(bits)) * column_scale_.read<kWhole>(first, count);
    output_.write<kWhole>(
        first, count,
        row_scale_.present() ? scaled * row_scale_.read<kWhole>(first, count) : scaled);
  }

  BlockOperand x_;
  Cursor<FloatLanes> column_scale_;
  Cursor<FloatLanes> row_scale_;
  Cursor<FloatLanes> output_;
};

template <int kMantissaBits, int kExponentBias>
FUSEWISE_INLINE Bits to_float8_bits(Vec x, float largest) {
  const Bits magnitude =
      round_to_narrow<kMantissaBits, kExponentBias>(clamp_max(abs(x), Vec(largest)));
  return select(x == x, magnitude, Bits(0x7f)) | (shift_right<24>(to_bits(x)) & Bits(0x80));
}

// From z in the input's slot to the output.
template <class Lanes>
class Quantise {
 public:
  static void run(const Block& block, const QuantPlan& plan) {
    if (block.columns <= tuning::kNarrowRow) return run_narrow(transposed(block), plan);
    Quantise stage(block, plan.quant_options);
    for (int64_t row = 0; row < block.rows; ++row, stage.next_row()) {
      stage.begin_row();
      if (plan.scaling == Scaling::Given) {
        stage.store_with_given_scale(block.columns);
      } else {
        stage.store_groups(block.columns,
                           plan.scaling == Scaling::ByRow ? block.columns : plan.group_size);
      }
    }
  }

 private:
  using V = typename Lanes::V;

  FUSEWISE_INLINE Quantise(const Block& block, const QuantOptions& options)
      : z_(block.operand[slot::kInput]),
        shift_(block.operand[slot::kShift]),
        smooth_(block.operand[slot::kSmooth]),
        floats_(block.operand[slot::kOutput]),
        output_(block.operand[slot::kOutput]),
        scale_(block.operand[slot::kScale]),
        options_(options),
        whole_(shift_.takes_whole() && smooth_.takes_whole() && floats_.takes_whole()) {}

  FUSEWISE_INLINE void begin_row() {
    z_.begin_reading_row();
    shift_.begin_reading_row();
    smooth_.begin_reading_row();
  }

  FUSEWISE_INLINE void next_row() {
    z_.next_row();
    shift_.next_row();
    smooth_.next_row();
    floats_.next_row();
    output_.data += output_.row_stride;
    scale_.data += scale_.row_stride;
  }

  // Such a row would waste most of a vector, so each lane takes one. The block is transposed.
  static void run_narrow(const Block& block, const QuantPlan& plan) {
    const Quantise start(block, plan.quant_options);
    for (int64_t first = 0; first < block.columns; first += Lanes::kCount) {
      const int64_t count = std::min<int64_t>(Lanes::kCount, block.columns - first);
      Quantise stage = start;
      const Vec inverse = plan.scaling == Scaling::Given
                              ? stage.given_inverse()
                              : start.store_lane_scales(first, count, block.rows);
      for (int64_t column = 0; column < block.rows; ++column, stage.next_row()) {
        stage.begin_row();
        stage.template store<false>(first, count, inverse);
      }
    }
  }

  // Returns their inverses.
  [[nodiscard]] FUSEWISE_INLINE Vec store_lane_scales(int64_t first, int64_t count,
                                                      int64_t columns) const {
    Quantise stage = *this;
    Bits amax(0);
    for (int64_t column = 0; column < columns; ++column, stage.next_row()) {
      stage.template find_largest<false>(first, count, amax);
    }
    const math::DynamicScale<Vec> found(from_bits(amax), output_.dtype, options_);
    FloatLanes::scatter(scale_.data + first * scale_.stride, DType::Float32, scale_.stride, count,
                        found.scale);
    return found.inverse;
  }

  [[nodiscard]] FUSEWISE_INLINE Vec given_inverse() {
    const float scale = scale_.data ? *reinterpret_cast<const float*>(scale_.data) : 1;
    tiny_scale_ = std::fabs(scale) < math::kTinyScale;
    return Vec(1 / (tiny_scale_ ? scale * math::kTinyScaleFactor : scale));
  }

  FUSEWISE_INLINE void store_with_given_scale(int64_t columns) {
    const Vec inverse = given_inverse();
    FUSEWISE_FOR_VECTORS(Lanes, 0, columns, whole_, store, inverse);
  }

  FUSEWISE_INLINE void store_groups(int64_t columns, int64_t size) const {
    char* scale = scale_.data;
    for (int64_t begin = 0; begin < columns; begin += size, scale += scale_.stride) {
      const int64_t end = std::min(begin + size, columns);
      Bits amax(0);
      FUSEWISE_FOR_VECTORS(Lanes, begin, end, true, find_largest, amax);
      const math::DynamicScale<Vec> found(largest_lane(amax), output_.dtype, options_);
      *reinterpret_cast<float*>(scale) = FloatLanes::first(found.scale);
      FUSEWISE_FOR_VECTORS(Lanes, begin, end, whole_, store, found.inverse);
    }
  }

  // Magnitudes order as their bits do, and NaN comes above them all.
  static FUSEWISE_INLINE Words larger_bits(Words a, Words b) { return Ints(a) > Ints(b) ? a : b; }

  template <bool kWhole>
  FUSEWISE_INLINE void find_largest(int64_t first, int64_t count, Bits& amax) const {
    const Bits bits = to_bits(abs(Vec(z_.template read<kWhole>(first, count))));
    amax = {larger_bits(amax.low, bits.low), larger_bits(amax.high, bits.high)};
  }

  static FUSEWISE_INLINE Vec largest_lane(Bits amax) {
    auto all = Floats(larger_bits(amax.low, amax.high));
    for (int width = kLanes; width > 1; width /= 2) {
      all = Floats(larger_bits(Words(shuffle<EveryOther<0>>(all, all, kAllLanes)),
                               Words(shuffle<EveryOther<1>>(all, all, kAllLanes))));
    }
    return {all, all};
  }

  template <bool kWhole>
  FUSEWISE_INLINE void store(int64_t first, int64_t count, Vec inverse) const {
    V z = z_.template read<kWhole>(first, count);
    if (shift_.present()) z = z + shift_.template read<kWhole>(first, count);
    if (smooth_.present()) z = z * smooth_.template read<kWhole>(first, count);
    if (!is_quantised(output_.dtype)) return floats_.template write<kWhole>(first, count, z);

    if (tiny_scale_) z = z * V(math::kTinyScaleFactor);
    const Bits bits = narrowed(Vec(z) * inverse);
    if constexpr (kWhole) {
      store_low_bytes(output_.data + first, bits);
    } else {
      alignas(Vec) char dense[sizeof(Vec)];
      store_low_bytes(dense, bits);
      FloatLanes::copy(output_.data + first * output_.stride, output_.stride, dense, 1, 1, count);
    }
  }

  [[nodiscard]] FUSEWISE_INLINE Bits narrowed(Vec x) const {
    if (output_.dtype == DType::E4M3) return to_float8_bits<3, 7>(x, largest_of(DType::E4M3));
    if (output_.dtype == DType::E5M2) return to_float8_bits<2, 15>(x, largest_of(DType::E5M2));
    // The bounds are whole, so clamping may come before rounding.
    const Vec bounded =
        select(x == x, math::clamp(x, Vec(options_.qmin), Vec(options_.qmax)), Vec(0));
    return to_bits((options_.rounds_away ? math::ties_moved_away(bounded) : bounded) +
                   Vec(math::kRoundingShift));
  }

  Cursor<Lanes> z_;
  Cursor<Lanes> shift_;
  Cursor<Lanes> smooth_;
  Cursor<Lanes> floats_;  // The output, if it is not quantised.
  BlockOperand output_;
  BlockOperand scale_;
  QuantOptions options_;
  bool whole_;
  bool tiny_scale_ = false;
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
