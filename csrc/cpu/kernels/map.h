// The map loop, with its biases and sums.
#pragma once

#include "cpu/simd/dense.h"
#include "math/elementwise/table.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class Map, class M, class Lanes>
class MapLoop {
 public:
  static void run(const Block& block) {
    MapLoop loop(block);
    loop.run_rows(block.rows, block.columns);
  }

 private:
  using V = typename Lanes::V;
  static constexpr bool kVector = Lanes::kCount > 1;
  static constexpr bool kPairs = Map::kPairs && kVector;
  static constexpr int kSums = Map::kSums ? Map::kOutputs : 0;

  FUSEWISE_INLINE explicit MapLoop(const Block& block)
      : inputs_(block.operand + slot::kInput, block.pairing),
        biases_(block.operand + slot::kBias, block.pairing),
        outputs_(block.operand + slot::kOutput, block.pairing),
        sums_(block.operand + slot::kSum, block.pairing),
        options_(block.options.as<typename Lanes::Scalar>()),
        biased_(biases_.present()),
        sums_columns_(sums_.present() && !block.sums_rows),
        sums_rows_(sums_.present() && block.sums_rows) {}

  // The commonest forward calls get a loop without branches: dense operands of one dtype, no
  // options. An operand of arithmetic may also be one value for each row.
  static constexpr bool kShort = std::is_same_v<M, math::Approximate<Vec, math::Short>>;
  template <DType kType>
  static constexpr bool kHasDenseLoop =
      kVector && !Map::kBackward && (!Map::kHasShort || kShort == (kType == DType::BFloat16));

  static constexpr bool kMayBroadcast = Map::kInputs > 1 && Map::kBiased == 0;

  // The dtype of the dense loop that suits this block, or Float64 if none does.
  [[nodiscard]] FUSEWISE_INLINE DType dense_dtype() const {
    const DType dtype = outputs_[0].is_dense(DType::BFloat16) ? DType::BFloat16 : DType::Float32;
    const bool has_options = biased_ || options_.limit_at != Limit::None || options_.has_offset ||
                             options_.rounds_steps || std::isnan(options_.parameter);
    return !has_options && inputs_.are_dense(dtype, kMayBroadcast) && outputs_.are_dense(dtype)
               ? dtype
               : DType::Float64;
  }

  // Returns the columns that it has done.
  template <DType kType>
  [[nodiscard]] FUSEWISE_INLINE int64_t run_dense(int64_t columns) const {
    const Options<float> options{.parameter = options_.parameter};
    const char* from[Map::kInputs];
    int64_t step[Map::kInputs];
    alignas(V) char spread[Map::kInputs][sizeof(V)];
    FUSEWISE_EACH(n, Map::kInputs) {
      from[n] = inputs_[n].data();
      step[n] = kWidth * size_of(kType);
      if (!kMayBroadcast || !inputs_[n].is_broadcast(kType)) continue;
      DenseAccess<kType>::template store<false>(spread[n],
                                                inputs_[n].template read<true>(0, kWidth));
      from[n] = spread[n];
      step[n] = 0;
    }
    int64_t first = 0;
    for (; first + kWidth <= columns; first += kWidth) {
      V x[Map::kInputs];
      V y[Map::kOutputs];
      FUSEWISE_EACH(n, Map::kInputs) {
        x[n] = DenseAccess<kType>::load(from[n]);
        prefetch<kType>(from[n] + tuning::kMapAheadBytes);
        from[n] += step[n];
      }
      Map::template apply<M>(x, y, options);
      FUSEWISE_EACH(m, Map::kOutputs) {
        DenseAccess<kType>::template store<!Map::kNeverRounds>(
            outputs_[m].data() + first * size_of(kType), y[m]);
      }
    }
    return first;
  }

  FUSEWISE_INLINE void run_rows(int64_t rows, int64_t columns) {
    const bool whole = inputs_.takes_whole() && biases_.takes_whole() && outputs_.takes_whole() &&
                       (sums_rows_ || sums_.takes_whole());
    const DType dense = dense_dtype();
    for (int64_t row = 0; row < rows; ++row) {
      inputs_.begin_reading_row();
      biases_.begin_reading_row();
      V row_sums[Map::kOutputs];
      FUSEWISE_EACH(m, Map::kOutputs) row_sums[m] = V(0);

      int64_t done = 0;
      if constexpr (kHasDenseLoop<DType::BFloat16>) {
        if (dense == DType::BFloat16) done = run_dense<DType::BFloat16>(columns);
      }
      if constexpr (kHasDenseLoop<DType::Float32>) {
        if (dense == DType::Float32) done = run_dense<DType::Float32>(columns);
      }
      FUSEWISE_FOR_VECTORS(Lanes, done, columns, whole, step, row, row_sums);

      if (sums_rows_) {
        FUSEWISE_EACH(m, kSums) {
          if (sums_[m].present()) sums_[m].template write<false>(0, 1, V(Lanes::sum(row_sums[m])));
        }
        sums_.next_row();
      }
      inputs_.next_row();
      biases_.next_row();
      outputs_.next_row();
    }
  }

  template <bool kWhole>
  FUSEWISE_INLINE void step(int64_t first, int64_t count, int64_t row, V* row_sums) const {
    V x[Map::kInputs];
    inputs_.template read<kWhole>(first, count, x);
    if constexpr (Map::kBiased > 0) {
      if (biased_) {
        V bias[Map::kBiased];
        biases_.template read<kWhole>(first, count, bias);
        FUSEWISE_EACH(n, Map::kBiased) x[n] = x[n] + bias[n];
      }
    }
    V y[Map::kOutputs];
    Map::template apply<M>(x, y, options_);
    outputs_.template write<kWhole>(first, count, y);

    if constexpr (Map::kSums) {
      if (sums_rows_) {
        FUSEWISE_EACH(m, kSums) {
          row_sums[m] = row_sums[m] + (kWhole ? y[m] : Lanes::head(y[m], count, V(0)));
        }
      } else if (sums_columns_) {
        if (row > 0) {
          V so_far[kSums];
          sums_.template read<kWhole>(first, count, so_far);
          FUSEWISE_EACH(m, kSums) y[m] = y[m] + so_far[m];
        }
        sums_.template write<kWhole>(first, count, y);
      }
    }
  }

  Cursors<Lanes, Map::kInputs, kPairs> inputs_;
  Cursors<Lanes, Map::kBiased, kPairs> biases_;
  Cursors<Lanes, Map::kOutputs, kPairs && Map::kBackward> outputs_;
  Cursors<Lanes, kSums, kPairs && Map::kBackward> sums_;
  Options<typename Lanes::Scalar> options_;
  bool biased_;
  bool sums_columns_;
  bool sums_rows_;
};

// Finds the loop for a formula, given the maths libraries for short and full precision.
template <class Lanes, class ShortMath, class FullMath>
struct MapTable {
  template <class Formula>
  static MapKernel visit(Direction direction, Precision precision) {
    using Forward = math::Map<Formula, Direction::Forward>;
    using Backward = math::Map<Formula, Direction::Backward>;
    if (direction == Direction::Backward) {
      if constexpr (Backward::kHasShort) {
        using MediumMath = typename FullMath::Cheaper;
        if (precision == Precision::Short) return &MapLoop<Backward, MediumMath, Lanes>::run;
      }
      return &MapLoop<Backward, FullMath, Lanes>::run;
    }
    if constexpr (Forward::kHasShort) {
      if (precision == Precision::Short) return &MapLoop<Forward, ShortMath, Lanes>::run;
    }
    return &MapLoop<Forward, FullMath, Lanes>::run;
  }

  static MapKernel find(FormulaId formula, Direction direction, Precision precision) {
    return visit_formula<MapTable>(formula, direction, precision);
  }
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
