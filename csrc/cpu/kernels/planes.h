// The plane loop: vectors run along the rows of a block, and sums along its rows or its columns.
#pragma once

#include "cpu/simd/lanes.h"
#include "math/planes/plane_table.h"

namespace fusewise::cpu::FUSEWISE_ISA {

// The rarer activations are out of line, so that they are compiled once and not for each loop. Such
// a call costs more than SiLU itself, where a vector is two registers.
template <class M, class V>
struct PlaneAct {
  using Math = M;
  static constexpr int kNone = int(ActivationRow::identity);
  static constexpr int kSilu = kFirstActLike[int(ActivationRow::silu)];

  int row;
  V parameter;

  [[nodiscard]] FUSEWISE_INLINE V value(V z) const {
    if (row == kNone) return z;
    return row == kSilu ? of(kSilu).value(z) : any_value(row, parameter, z);
  }
  [[nodiscard]] FUSEWISE_INLINE V gradient(V z, V grad) const {
    if (row == kNone) return grad;
    return row == kSilu ? of(kSilu).gradient(z, grad) : any_gradient(row, parameter, z, grad);
  }

 private:
  using Any = math::AnyAct<M, V>;

  [[nodiscard]] FUSEWISE_INLINE Any of(int known_row) const { return {known_row, parameter}; }

  static FUSEWISE_OUTLINE V any_value(int row, V parameter, V z) {
    return Any{row, parameter}.value(z);
  }
  static FUSEWISE_OUTLINE V any_gradient(int row, V parameter, V z, V grad) {
    return Any{row, parameter}.gradient(z, grad);
  }
};

template <class F, class M, class Lanes>
class PlaneLoop {
 public:
  static void run(const Block& block, const PlaneOptions<double>& options) {
    PlaneLoop loop(block, options);
    const bool whole = loop.inputs_.takes_whole() && loop.output_.takes_whole();
    for (int64_t row = 0; row < block.rows; ++row) {
      if (kSums > 0 && (row == 0 || block.sums_rows)) loop.begin_sums(row);
      loop.inputs_.begin_reading_row();
      FUSEWISE_FOR_VECTORS(Lanes, 0, block.columns, whole, loop.template step);
      if (kSums > 0 && (row + 1 == block.rows || block.sums_rows)) loop.store_sums(row);
      loop.inputs_.next_row();
      loop.output_.next_row();
    }
  }

 private:
  using V = typename Lanes::V;
  using Scalar = typename Lanes::Scalar;
  static constexpr int kInputs = F::kInputs;
  static constexpr int kSums = F::kSums;
  static constexpr int kPartials = kSums + int(F::kPivots);

  FUSEWISE_INLINE PlaneLoop(const Block& block, const PlaneOptions<double>& options)
      : block_(block),
        inputs_(block.operand, Pairing::None),
        output_(block.operand[slot::kPlaneOutput]),
        options_(options.as<Scalar>()),
        act_{options.act, V(options.parameter)} {}

  // The columns that have sums of their own.
  [[nodiscard]] FUSEWISE_INLINE int64_t kept() const {
    return block_.sums_rows ? 1 : block_.columns;
  }

  FUSEWISE_INLINE void begin_sums(int64_t row) {
    for (int64_t first = 0; first < kept(); first += Lanes::kCount) {
      V* const sums = partials_[first / Lanes::kCount];
      FUSEWISE_EACH(s, kSums) sums[s] = V(0);
      if constexpr (F::kPivots) sums[kSums] = pivot(row, first);
    }
  }

  [[nodiscard]] V pivot(int64_t row, int64_t first) const {
    const BlockOperand& x = block_.operand[0];
    const char* const from = x.data + row * x.row_stride + first * x.stride;
    const int64_t lanes = std::min<int64_t>(Lanes::kCount, block_.columns - first);
    if (block_.sums_rows) {
      return V(Lanes::sum(Lanes::gather(from, x.dtype, x.stride, lanes)) / Scalar(lanes));
    }
    const int64_t count = std::min<int64_t>(math::kPivotElements, block_.rows);
    V total(0);
    for (int64_t i = 0; i < count; ++i) {
      total = total + Lanes::gather(from + i * x.row_stride, x.dtype, x.stride, lanes);
    }
    return total / V(double(count));
  }

  template <bool kWhole>
  FUSEWISE_INLINE void step(int64_t first, int64_t count) {
    V x[kInputs + 1], y[std::max(kSums, 1)];
    inputs_.template read<kWhole>(first, count, x);
    V* const sums = partials_[kSums == 0 || block_.sums_rows ? 0 : first / Lanes::kCount];
    if constexpr (F::kPivots) x[kInputs] = sums[kSums];
    F::apply(x, act_, options_, y);
    if constexpr (kSums == 0) output_.template write<kWhole>(first, count, y[0]);
    FUSEWISE_EACH(s, kSums) sums[s] = sums[s] + (kWhole ? y[s] : Lanes::head(y[s], count, V(0)));
  }

  FUSEWISE_INLINE void store_sums(int64_t row) const {
    FUSEWISE_EACH(s, kPartials) {
      const BlockOperand& to = block_.operand[slot::kSum + s];
      if (!to.data) continue;
      if (block_.sums_rows) {
        const V total = s < kSums ? V(Lanes::sum(partials_[0][s])) : partials_[0][s];
        Lanes::scatter(to.data + row * to.row_stride, to.dtype, 0, 1, total);
        continue;
      }
      for (int64_t first = 0; first < block_.columns; first += Lanes::kCount) {
        Lanes::scatter(to.data + first * to.stride, to.dtype, to.stride,
                       std::min<int64_t>(Lanes::kCount, block_.columns - first),
                       partials_[first / Lanes::kCount][s]);
      }
    }
  }

  const Block& block_;
  Cursors<Lanes, kInputs, false> inputs_;
  Cursor<Lanes> output_;
  PlaneOptions<Scalar> options_;
  PlaneAct<M, V> act_;
  V partials_[kSums > 0 ? tuning::kPlaneColumns / Lanes::kCount : 1][std::max(kPartials, 1)];
};

template <class Lanes, class M>
void run_plane(const Block& block, const PlanePlan& plan) {
#define FUSEWISE_CASE(name, Formula)                                           \
  if (plan.plane_formula == PlaneFormula::name) {                              \
    return PlaneLoop<math::Formula, M, Lanes>::run(block, plan.plane_options); \
  }
  FUSEWISE_CPU_PLANE_FORMULAS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
}

}  // namespace fusewise::cpu::FUSEWISE_ISA
