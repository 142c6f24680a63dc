// The row loop: one pass for a row's sums, and one, from cache, for its results.
#pragma once

#include "cpu/simd/columns.h"
#include "math/rows.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class F, class M, class Lanes>
class RowLoop {
 public:
  static void run(const Block& block, const RowOptions<double>& options) {
    if constexpr (Lanes::kCount > 1 && !F::kSumsColumns) {
      if (block.columns <= kMostColumns) return run_narrow(block, options);
    }
    RowLoop loop(block, options);
    for (int64_t row = 0; row < block.rows; ++row) {
      loop.inputs_.begin_reading_row();
      V sums[F::kSums];
      loop.add_up(sums);
      loop.emit(F::template factors<M>(sums, V(1 / double(loop.columns_)), loop.options_),
                row == 0);
      loop.inputs_.next_row();
      loop.outputs_.next_row();
    }
  }

 private:
  using V = typename Lanes::V;
  static constexpr int kStored = F::kOutputs - (F::kSumsColumns ? 1 : 0);
  static constexpr int kWeight = F::kInputs - 1;
  // A lane adds few enough terms for float32; the runs of a row are added in float64.
  static constexpr int64_t kRun = 32 * Lanes::kCount;

  // Such a row would waste most of a vector, so each lane takes a row of its own.
  static void run_narrow(const Block& block, const RowOptions<double>& options) {
    const RowOptions<float> narrowed = options.as<float>();
    for (int64_t first = 0; first < block.rows; first += Lanes::kCount) {
      const int64_t count = std::min<int64_t>(Lanes::kCount, block.rows - first);
      V in[F::kInputs][kMostColumns];
      FUSEWISE_EACH(n, F::kInputs) {
        NarrowRows(block.operand[slot::kInput + n], block.columns, first, count).read(in[n]);
      }
      typename F::template Held<V> held[kMostColumns];
      V sums[F::kSums];
      FUSEWISE_EACH(s, F::kSums) sums[s] = V(0);
      for (int64_t column = 0; column < block.columns; ++column) {
        V x[F::kInputs];
        FUSEWISE_EACH(n, F::kInputs) x[n] = in[n][column];
        held[column] = F::template hold<M>(x, narrowed);
        V terms[F::kSums];
        F::terms(held[column], terms);
        FUSEWISE_EACH(s, F::kSums) sums[s] = sums[s] + terms[s];
      }
      const auto factors = F::template factors<M>(sums, V(1 / double(block.columns)), narrowed);
      V out[F::kOutputs][kMostColumns];
      for (int64_t column = 0; column < block.columns; ++column) {
        V y[F::kOutputs];
        F::outputs(held[column], factors, narrowed, y);
        FUSEWISE_EACH(m, F::kOutputs) out[m][column] = y[m];
      }
      FUSEWISE_EACH(m, F::kOutputs) {
        NarrowRows(block.operand[slot::kOutput + m], block.columns, first, count).write(out[m]);
      }
    }
  }

  FUSEWISE_INLINE RowLoop(const Block& block, const RowOptions<double>& options)
      : inputs_(block.operand + slot::kInput, Pairing::None),
        outputs_(block.operand + slot::kOutput, Pairing::None),
        column_sums_(block.operand[slot::kSum]),
        options_(options.as<typename Lanes::Scalar>()),
        columns_(block.columns),
        whole_(inputs_.takes_whole() && outputs_.takes_whole()),
        adds_once_(can_add_once(block)) {}

  // Whether the first pass may store the sum of the addends, for the second to read back. A cursor
  // does not read a row of one element again, and a single row may be written over its weight.
  static FUSEWISE_INLINE bool can_add_once(const Block& block) {
    if constexpr (F::kEarlyOutput < 0) {
      return false;
    } else {
      const BlockOperand& sum = block.operand[slot::kOutput + F::kEarlyOutput];
      return sum.stride != 0 && sum.data != block.operand[slot::kInput + kWeight].data;
    }
  }

  template <bool kWhole>
  FUSEWISE_INLINE auto hold(int64_t first, int64_t count) const {
    V x[F::kInputs];
    inputs_.template read<kWhole>(first, count, x);
    return F::template hold<M>(x, options_);
  }

  FUSEWISE_INLINE void add_up(V* sums) const {
    double totals[F::kSums] = {};
    for (int64_t run = 0; run < columns_; run += kRun) {
      FUSEWISE_EACH(s, F::kSums) sums[s] = V(0);
      FUSEWISE_FOR_VECTORS(Lanes, run, std::min(run + kRun, columns_), whole_, add_terms, sums);
      FUSEWISE_EACH(s, F::kSums) totals[s] += Lanes::sum(sums[s]);
    }
    FUSEWISE_EACH(s, F::kSums) sums[s] = V(totals[s]);
  }

  template <bool kWhole>
  FUSEWISE_INLINE void add_terms(int64_t first, int64_t count, V* sums) const {
    const auto held = hold<kWhole>(first, count);
    V terms[F::kSums];
    F::terms(held, terms);
    FUSEWISE_EACH(s, F::kSums) {
      sums[s] = sums[s] + (kWhole ? terms[s] : Lanes::head(terms[s], count, V(0)));
    }
    if constexpr (F::kEarlyOutput >= 0) {
      if (adds_once_) outputs_[F::kEarlyOutput].template write<kWhole>(first, count, held.h);
    }
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Factors& factors, bool first_row) const {
    FUSEWISE_FOR_VECTORS(Lanes, 0, columns_, whole_, emit_vector, factors, first_row);
  }

  template <bool kWhole, class Factors>
  FUSEWISE_INLINE void emit_vector(int64_t first, int64_t count, const Factors& factors,
                                   bool first_row) const {
    V y[F::kOutputs];
    if constexpr (F::kEarlyOutput >= 0) {
      if (adds_once_) {
        const typename F::template Held<V> held{
            .h = outputs_[F::kEarlyOutput].template read<kWhole>(first, count),
            .weight = inputs_[kWeight].template read<kWhole>(first, count)};
        F::outputs(held, factors, options_, y);
        return outputs_[0].template write<kWhole>(first, count, y[0]);
      }
    }
    F::outputs(hold<kWhole>(first, count), factors, options_, y);
    outputs_.template write<kWhole>(first, count, y);
    if constexpr (F::kSumsColumns) {
      if (!column_sums_.present()) return;
      const V so_far = first_row ? V(0) : column_sums_.template read<kWhole>(first, count);
      column_sums_.template write<kWhole>(first, count, so_far + y[kStored]);
    }
  }

  Cursors<Lanes, F::kInputs, false> inputs_;
  Cursors<Lanes, kStored, false> outputs_;
  Cursor<Lanes> column_sums_;
  RowOptions<typename Lanes::Scalar> options_;
  int64_t columns_;
  bool whole_;
  bool adds_once_;
};

template <class Lanes, class M>
struct RowTable {
  template <class Formula>
  static RowKernel visit() {
    return &RowLoop<Formula, M, Lanes>::run;
  }

  static RowKernel find(RowFormula formula) { return math::visit_row_formula<RowTable>(formula); }
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
