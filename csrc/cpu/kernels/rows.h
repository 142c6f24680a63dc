// The row loop: one pass for a row's sums, and one, from cache, for its results.
#pragma once

#include "cpu/simd/columns.h"
#include "math/row_table.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class F, class M, class Lanes>
class RowLoop {
 public:
  static void run(const Block& block, const RowOptions<double>& options) {
    if constexpr (Lanes::kCount > 1) {
      if (block.columns <= tuning::kNarrowRow) return run_narrow(block, options);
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
  using Traits = math::RowTraits<F>;
  static constexpr int kInputs = Traits::kInputs;
  static constexpr int kOutputs = Traits::kOutputs;
  static constexpr int kStored = Traits::kStored;
  static constexpr int kColumnSums = Traits::kColumnSums;
  static constexpr int64_t kRun = tuning::kRowRunVectors * Lanes::kCount;

  static constexpr bool is_data_input(int n) { return (Traits::kDataInputs >> n & 1) != 0; }

  // Such a row would waste most of a vector, so each lane takes a row of its own.
  static void run_narrow(const Block& block, const RowOptions<double>& options) {
    const RowOptions<float> narrowed = options.as<float>();
    V column_sums[std::max(kColumnSums, 1)][tuning::kNarrowRow];
    FUSEWISE_EACH(c, kColumnSums) {
      for (V& sum : column_sums[c]) sum = V(0);
    }
    for (int64_t first = 0; first < block.rows; first += Lanes::kCount) {
      const int64_t count = std::min<int64_t>(Lanes::kCount, block.rows - first);
      V in[kInputs][tuning::kNarrowRow];
      FUSEWISE_EACH(n, kInputs)
        NarrowRows(block.operand[n], block.columns, first, count).read(in[n]);
      typename F::template Held<V> held[tuning::kNarrowRow];
      V sums[F::kSums];
      FUSEWISE_EACH(s, F::kSums) sums[s] = V(0);
      for (int64_t column = 0; column < block.columns; ++column) {
        V x[kInputs];
        FUSEWISE_EACH(n, kInputs) x[n] = in[n][column];
        held[column] = F::template hold<M>(x, narrowed);
        V terms[F::kSums];
        F::terms(held[column], terms);
        FUSEWISE_EACH(s, F::kSums) sums[s] = sums[s] + terms[s];
      }
      const auto factors = F::template factors<M>(sums, V(1 / double(block.columns)), narrowed);
      V out[kStored][tuning::kNarrowRow];
      for (int64_t column = 0; column < block.columns; ++column) {
        V y[kOutputs];
        F::outputs(held[column], factors, narrowed, y);
        FUSEWISE_EACH(m, kStored) out[m][column] = y[m];
        FUSEWISE_EACH(c, kColumnSums) {
          V& sum = column_sums[c][column];
          sum = sum + Lanes::head(y[kStored + c], count, V(0));
        }
      }
      FUSEWISE_EACH(m, kStored) {
        NarrowRows(block.operand[kInputs + m], block.columns, first, count).write(out[m]);
      }
    }
    FUSEWISE_EACH(c, kColumnSums) {
      auto* const slice = reinterpret_cast<float*>(block.operand[kInputs + kStored + c].data);
      for (int64_t column = 0; slice && column < block.columns; ++column) {
        slice[column] = Lanes::sum(column_sums[c][column]);
      }
    }
  }

  FUSEWISE_INLINE RowLoop(const Block& block, const RowOptions<double>& options)
      : inputs_(block.operand, Pairing::None),
        outputs_(block.operand + kInputs, Pairing::None),
        column_sums_(block.operand + kInputs + kStored, Pairing::None),
        options_(options.as<typename Lanes::Scalar>()),
        columns_(block.columns),
        whole_(inputs_.takes_whole() && outputs_.takes_whole()),
        stores_early_(can_store_early(block)) {}

  // Whether the first pass may store the early output, for the second to read in place of the data.
  // A cursor would not read a row of one element again, and a single row may be written over a
  // per-column input that the second pass still needs.
  static FUSEWISE_INLINE bool can_store_early(const Block& block) {
    if constexpr (F::kEarlyOutput < 0) {
      return false;
    } else {
      const BlockOperand& early = block.operand[kInputs + F::kEarlyOutput];
      bool can = early.stride != 0;
      FUSEWISE_EACH(n, kInputs)
        can = can && (is_data_input(n) || early.data != block.operand[n].data);
      return can;
    }
  }

  template <bool kWhole>
  FUSEWISE_INLINE auto hold(int64_t first, int64_t count) const {
    V x[kInputs];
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
      if (!stores_early_) return;
      outputs_[F::kEarlyOutput].template write<kWhole>(first, count, F::early_output(held));
    }
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Factors& factors, bool first_row) const {
    FUSEWISE_FOR_VECTORS(Lanes, 0, columns_, whole_, emit_vector, factors, first_row);
  }

  template <bool kWhole, class Factors>
  FUSEWISE_INLINE void emit_vector(int64_t first, int64_t count, const Factors& factors,
                                   bool first_row) const {
    if constexpr (F::kEarlyOutput >= 0) {
      if (stores_early_) return emit_from_early<kWhole>(first, count, factors);
    }
    V y[kOutputs];
    F::outputs(hold<kWhole>(first, count), factors, options_, y);
    outputs_.template write<kWhole>(first, count, y);
    FUSEWISE_EACH(c, kColumnSums) {
      if (!column_sums_[c].present()) continue;
      const V so_far = first_row ? V(0) : column_sums_[c].template read<kWhole>(first, count);
      column_sums_[c].template write<kWhole>(first, count, so_far + y[kStored + c]);
    }
  }

  template <bool kWhole, class Factors>
  FUSEWISE_INLINE void emit_from_early(int64_t first, int64_t count, const Factors& factors) const {
    static_assert(kColumnSums == 0);
    const V early = outputs_[F::kEarlyOutput].template read<kWhole>(first, count);
    V x[kInputs];
    FUSEWISE_EACH(n, kInputs) {
      x[n] = is_data_input(n) ? V(0) : inputs_[n].template read<kWhole>(first, count);
    }
    V y[kOutputs];
    F::outputs(F::resume(early, x, options_), factors, options_, y);
    FUSEWISE_EACH(m, kStored) {
      if (m != F::kEarlyOutput) outputs_[m].template write<kWhole>(first, count, y[m]);
    }
  }

  Cursors<Lanes, kInputs, false> inputs_;
  Cursors<Lanes, kStored, false> outputs_;
  Cursors<Lanes, kColumnSums, false> column_sums_;
  RowOptions<typename Lanes::Scalar> options_;
  int64_t columns_;
  bool whole_;
  bool stores_early_;
};

template <class Lanes, class M>
struct RowTable {
  template <class Formula>
  static RowKernel visit() {
    return &RowLoop<Formula, M, Lanes>::run;
  }

  static RowKernel find(RowFormula formula) { return visit_row_formula<RowTable>(formula); }
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
