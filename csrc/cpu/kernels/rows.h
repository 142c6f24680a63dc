// The row loop: a pass for each round of a row's sums, and one for its results. All but the first
// read from cache.
#pragma once

#include "cpu/simd/columns.h"
#include "math/rowwise/row_table.h"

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
      loop.run_row(row == 0);
      loop.inputs_.next_row();
      loop.outputs_.next_row();
      loop.column_sums_.next_row();
    }
  }

 private:
  using V = typename Lanes::V;
  using Traits = math::RowTraits<F>;
  static constexpr int kInputs = Traits::kInputs;
  static constexpr int kOutputs = Traits::kOutputs;
  static constexpr int kStored = Traits::kStored;
  static constexpr int kColumnSums = Traits::kColumnSums;
  static constexpr int kSums = F::kSums;
  static constexpr int kSumPlaces = Traits::kSumPlaces;
  static constexpr int64_t kRun = tuning::kRowRunVectors * Lanes::kCount;
  static_assert(Traits::kOperands <= slot::kCount && kColumnSums <= kMostSums,
                "a plan is too small");

  static constexpr bool is_data_input(int n) { return (Traits::kDataInputs >> n & 1) != 0; }

  // The partial sums of a block's rows share one place. An output with a place for each is stored.
  static FUSEWISE_INLINE bool is_summed(const Block& block, int c) {
    const BlockOperand& output = block.operand[kInputs + kStored + c];
    return (Traits::kBroadcastOutputs >> (kStored + c) & 1) == 0 || output.row_stride == 0;
  }

  static FUSEWISE_INLINE math::Centring<V> uncentred(int64_t columns) {
    return {V(0), V(double(columns)), V(1 / double(columns))};
  }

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
      math::Centring<V> row = uncentred(block.columns);
      for (int64_t column = 0; column < block.columns; ++column) {
        V x[kInputs];
        FUSEWISE_EACH(n, kInputs) x[n] = in[n][column];
        held[column] = F::template hold<M>(x, narrowed);
        if constexpr (F::kCentres) row.mean = row.mean + held[column].x;
      }
      row.mean = row.mean * row.per_column;
      V sums[kSumPlaces];
      FUSEWISE_EACH(s, kSumPlaces) sums[s] = V(0);
      for (int64_t column = 0; column < block.columns; ++column) {
        V terms[kSumPlaces];
        math::row_terms<F>(held[column], row, terms);
        FUSEWISE_EACH(s, kSums) sums[s] = sums[s] + terms[s];
      }
      const auto factors = math::row_factors<F, M>(sums, row, narrowed);
      V out[kOutputs][tuning::kNarrowRow];
      for (int64_t column = 0; column < block.columns; ++column) {
        V y[kOutputs];
        F::outputs(held[column], factors, narrowed, y);
        FUSEWISE_EACH(m, kOutputs) out[m][column] = y[m];
        FUSEWISE_EACH(c, kColumnSums) {
          V& sum = column_sums[c][column];
          sum = sum + Lanes::head(y[kStored + c], count, V(0));
        }
      }
      FUSEWISE_EACH(m, kOutputs) {
        if (m >= kStored && is_summed(block, m - kStored)) continue;
        NarrowRows(block.operand[kInputs + m], block.columns, first, count).write(out[m]);
      }
    }
    FUSEWISE_EACH(c, kColumnSums) {
      const BlockOperand& output = block.operand[kInputs + kStored + c];
      if (!output.data || !is_summed(block, c)) continue;
      for (int64_t column = 0; column < block.columns; ++column) {
        Lanes::scatter(output.data + column * output.stride, output.dtype, 0, 1,
                       V(Lanes::sum(column_sums[c][column])));
      }
    }
  }

  FUSEWISE_INLINE RowLoop(const Block& block, const RowOptions<double>& options)
      : inputs_(block.operand, Pairing::None),
        outputs_(block.operand + kInputs, Pairing::None),
        column_sums_(block.operand + kInputs + kStored, Pairing::None),
        options_(options.as<typename Lanes::Scalar>()),
        columns_(block.columns),
        whole_(inputs_.takes_whole() && outputs_.takes_whole() && column_sums_.takes_whole()),
        stores_early_(can_store_early(block)) {
    FUSEWISE_EACH(c, kColumnSums) summed_ |= unsigned(is_summed(block, c)) << c;
  }

  // Whether the first pass may store the early output, for later ones to read in place of the data.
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

  FUSEWISE_INLINE void run_row(bool first_row) const {
    math::Centring<V> row = uncentred(columns_);
    if constexpr (F::kCentres) {
      add_up<Round::Mean, 1>(row, &row.mean);
      row.mean = row.mean * row.per_column;
    }
    V sums[kSumPlaces];
    if constexpr (kSums > 0) add_up<Round::Sums, kSums>(row, sums);
    const auto factors = math::row_factors<F, M>(sums, row, options_);
    FUSEWISE_FOR_VECTORS(Lanes, 0, columns_, whole_, emit, factors, first_row);
  }

  template <bool kWhole, bool kFirstPass>
  FUSEWISE_INLINE auto hold(int64_t first, int64_t count) const {
    V x[kInputs];
    if constexpr (F::kEarlyOutput >= 0 && !kFirstPass) {
      if (stores_early_) {
        FUSEWISE_EACH(n, kInputs) {
          x[n] = is_data_input(n) ? V(0) : inputs_[n].template read<kWhole>(first, count);
        }
        return F::resume(outputs_[F::kEarlyOutput].template read<kWhole>(first, count), x,
                         options_);
      }
    }
    inputs_.template read<kWhole>(first, count, x);
    const auto held = F::template hold<M>(x, options_);
    if constexpr (F::kEarlyOutput >= 0 && kFirstPass) {
      if (stores_early_) {
        outputs_[F::kEarlyOutput].template write<kWhole>(first, count, F::early_output(held));
      }
    }
    return held;
  }

  enum class Round : uint8_t { Mean, Sums };

  template <Round kRound, int kCount>
  FUSEWISE_INLINE void add_up(const math::Centring<V>& row, V* results) const {
    double totals[kCount] = {};
    for (int64_t run = 0; run < columns_; run += kRun) {
      V sums[kCount];
      FUSEWISE_EACH(s, kCount) sums[s] = V(0);
      FUSEWISE_FOR_VECTORS(Lanes, run, std::min(run + kRun, columns_), whole_, add_terms,
                           std::integral_constant<Round, kRound>{}, row, sums);
      FUSEWISE_EACH(s, kCount) totals[s] += Lanes::sum(sums[s]);
    }
    FUSEWISE_EACH(s, kCount) results[s] = V(totals[s]);
  }

  template <bool kWhole, Round kRound, int kCount>
  FUSEWISE_INLINE void add_terms(int64_t first, int64_t count,
                                 std::integral_constant<Round, kRound>,
                                 const math::Centring<V>& row, V (&sums)[kCount]) const {
    const auto held = hold < kWhole, kRound == Round::Mean || !F::kCentres > (first, count);
    V terms[kCount];
    if constexpr (kRound == Round::Mean) {
      terms[0] = held.x;
    } else {
      math::row_terms<F>(held, row, terms);
    }
    FUSEWISE_EACH(s, kCount) {
      sums[s] = sums[s] + (kWhole ? terms[s] : Lanes::head(terms[s], count, V(0)));
    }
  }

  template <bool kWhole, class Factors>
  FUSEWISE_INLINE void emit(int64_t first, int64_t count, const Factors& factors,
                            bool first_row) const {
    V y[kOutputs];
    F::outputs(hold<kWhole, false>(first, count), factors, options_, y);
    FUSEWISE_EACH(m, kStored) {
      if (!outputs_[m].present() || (m == F::kEarlyOutput && stores_early_)) continue;
      outputs_[m].template write<kWhole>(first, count, y[m]);
    }
    FUSEWISE_EACH(c, kColumnSums) {
      if (!column_sums_[c].present()) continue;
      const bool adds = !first_row && (summed_ >> c & 1) != 0;
      const V so_far = adds ? column_sums_[c].template read<kWhole>(first, count) : V(0);
      column_sums_[c].template write<kWhole>(first, count, so_far + y[kStored + c]);
    }
  }

  Cursors<Lanes, kInputs, false> inputs_;
  Cursors<Lanes, kStored, false> outputs_;
  Cursors<Lanes, kColumnSums, false> column_sums_;
  RowOptions<typename Lanes::Scalar> options_;
  int64_t columns_;
  bool whole_;
  bool stores_early_;
  unsigned summed_ = 0;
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
