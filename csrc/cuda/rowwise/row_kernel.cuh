// The kernel that runs a formula of math/rows.h.
#pragma once

#include "cuda/common/precision.cuh"

#include <algorithm>

#include "cuda/common/row_fragment.cuh"
#include "math/rows.h"

namespace fusewise::cuda {

// Tiny rows are one thread's share. Held rows fit the registers of a block; long ones do not.
enum class Length { Tiny, Held, Long };

constexpr Length length_of(int64_t width) {
  if (width <= kShare) return Length::Tiny;
  return width <= tuning::kLongestHeldRow ? Length::Held : Length::Long;
}

constexpr int kMostHeld = tuning::kRowShares * kShare;  // Elements of a thread.

// How threads share rows. It depends on the width alone, and so does the order of a row's sum.
struct RowLaunchConfig {
  int lanes;    // Of a team (row_fragment.cuh).
  int threads;  // For one row.
  int rows;     // Of a block.

  static RowLaunchConfig of(int64_t width) {
    if (length_of(width) == Length::Long) return {kWarp, tuning::kLongRowThreads, 1};
    const int64_t wanted = ceil_div(width, kMostHeld);
    if (wanted > kWarp) return {kWarp, int(ceil_div(wanted, kWarp) * kWarp), 1};
    const int lanes = power_of_two_covering(wanted, kWarp);
    return {lanes, lanes, tuning::kNarrowRowThreads / lanes};
  }
};

// Where blocks share a long row (blockIdx.y), one launch finds the sums of each one's segment. In a
// second, each block adds those up, and writes its segment's outputs.
enum class Phase : uint8_t { WholeRows, SegmentSums, SegmentOutputs };

// The kernel's operands are the formula's inputs, and then its outputs.
template <class F>
struct RowArguments {
  RowWalk<math::RowTraits<F>::kOperands> walk;
  RowLaunchConfig config;
  bool accumulates;     // Column sums are added to what their slice holds.
  uint32_t rows_ahead;  // How far ahead to prefetch; UINT32_MAX for not at all.
  float per_column32;
  double per_column64;
  RowOptions<float> options32;
  RowOptions<double> options64;
  Phase phase;
  int64_t segment;     // In columns.
  char* segment_sums;  // By row, then segment, then sum.
};

template <class F, class Traits = math::RowTraits<F>>
constexpr int kPrefetchedInputs = std::min(
    std::countr_one(Traits::kDataInputs),
    tuning::prefetched_row_inputs(std::popcount(Traits::kDataInputs), Traits::kColumnSums > 0));

template <class F, int kVariant, Length kLength>
class RowThread {
 public:
  FUSEWISE_INLINE explicit RowThread(const RowArguments<F>& args) : args_(args) {
    if (args.config.rows > 1) {
      thread_ = threadIdx.x & (args.config.lanes - 1);
      place_ = threadIdx.x >> (__ffs(args.config.lanes) - 1);
    } else {
      thread_ = threadIdx.x;
    }
    options_ = in_precision<kStorage>(args.options32, args.options64);
    if constexpr (is_fixed(kStorage)) options_.dtype = dtype_of(kStorage);
  }

  FUSEWISE_INLINE void run() {
    const uint32_t rows = args_.walk.map.offset_calc.count;
    uint32_t first = blockIdx.x * args_.config.rows;
    Start start(args_.walk, first + place_);
    wait_for_inputs(args_.walk.map, args_);
    while (true) {
      const uint32_t row = first + place_;
      if (row < rows && args_.rows_ahead < rows - row) prefetch_ahead(start);
      run_row(start, row, row < rows);
      first += gridDim.x * args_.config.rows;
      if (kColumnSums == 0 || first >= rows) break;
      start = Start(args_.walk, first + place_);
    }
    if constexpr (!kLong) flush_column_sums(fragment_at(0));
  }

 private:
  static constexpr bool kLong = kLength == Length::Long;
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  using Traits = math::RowTraits<F>;
  static constexpr int kInputs = Traits::kInputs;
  static constexpr int kOutputs = Traits::kOutputs;
  static constexpr int kStored = Traits::kStored;
  static constexpr int kColumnSums = Traits::kColumnSums;
  using S = Scalar<kStorage>;
  using M = FullMath<kStorage>;
  using Fragment =
      RowFragment<Traits::kOperands, kWidth, kLength == Length::Tiny ? 1 : tuning::kRowShares>;
  static constexpr int kHeld = Fragment::kCount;
  using Start = RowStart<Traits::kOperands>;
  using Held = typename F::template Held<S>;
  using Data = Tile<kStorage, kWidth, Fragment::kPacks>;
  using PerColumn = Tile<any_dtype(kStorage), kWidth, Fragment::kPacks>;

  static FUSEWISE_INLINE bool is_data_input(int n) { return (Traits::kDataInputs >> n & 1) != 0; }

  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE Fragment fragment_at(int64_t first) const {
    return Fragment(args_.walk, first, thread_, args_.config.threads,
                    kLong ? kWarp : args_.config.lanes);
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_fragment(Body body) const {
    if constexpr (kLong) {
      using Column = typename Fragment::Column;
      const auto end = Column(min((blockIdx.y + 1) * args_.segment, args_.walk.width));
#pragma unroll 1
      for (auto first = Column(blockIdx.y * args_.segment); first < end;
           first += tuning::kLongRowThreads * kHeld) {
        body(fragment_at(first));
      }
    } else {
      body(fragment_at(0));
    }
  }

  FUSEWISE_INLINE void run_row(const Start& start, uint32_t row, bool live) {
    S shares[F::kSums][kShare];
    FUSEWISE_UNROLL(s, F::kSums) {
      FUSEWISE_UNROLL(i, kShare) shares[s][i] = -0.0F;
    }
    Held held[kHeld];
    if (kLong && args_.phase == Phase::SegmentOutputs) {
      for (uint32_t segment = thread_; segment < gridDim.y; segment += tuning::kLongRowThreads) {
        FUSEWISE_UNROLL(s, F::kSums) shares[s][0] += sums_of(row, segment)[s];
      }
    } else {
      for_each_fragment([&](const Fragment& fragment) {
        load(start, fragment, held);
        add_terms(fragment, held, shares);
      });
    }
    if constexpr (!kLong && F::kEarlyOutput >= 0) {
      if (live) emit_early(start, fragment_at(0), held);
    }
    S sums[F::kSums];
    reduce(shares, sums);
    if (kLong && args_.phase == Phase::SegmentSums) {
      FUSEWISE_UNROLL(s, F::kSums) {
        if (thread_ == 0) sums_of(row, blockIdx.y)[s] = sums[s];
      }
      return;
    }
    const S per_column = in_precision<kStorage>(args_.per_column32, args_.per_column64);
    const auto factors = F::template factors<M>(sums, per_column, options_);
    if (!live) return;
    for_each_fragment([&](const Fragment& fragment) {
      if constexpr (kLong) load(start, fragment, held);
      emit(start, fragment, held, factors);
    });
  }

  FUSEWISE_INLINE void load(const Start& start, const Fragment& fragment, Held* held) const {
    const auto packs_of = [&](int n) {
      return [&, n](int u) { return fragment.address(start, n, u); };
    };
    Data data[kInputs];
    S in[kInputs][kHeld];
    FUSEWISE_UNROLL(n, kInputs) {
      if (n > 0 && is_data_input(n)) Data::prefetch_if_unaligned(operand(n), packs_of(n));
    }
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_data_input(n)) data[n].fetch_or_zero(operand(n), packs_of(n));
    }
    // These come from cache while the data is still on its way.
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_data_input(n)) continue;
      PerColumn::load(operand(n), packs_of(n), in[n], /*in_loop=*/kLong || kColumnSums > 0);
    }
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_data_input(n)) data[n].decode_or_zero(operand(n), in[n]);
    }
    FUSEWISE_UNROLL(i, kHeld) {
      S x[kInputs];
      FUSEWISE_UNROLL(n, kInputs) x[n] = in[n][i];
      held[i] = F::template hold<M>(x, options_);
    }
  }

  FUSEWISE_INLINE void add_terms(const Fragment& fragment, const Held* held,
                                 S (&shares)[F::kSums][kShare]) const {
    FUSEWISE_UNROLL(i, kHeld) {
      S terms[F::kSums];
      F::terms(held[i], terms);
      if (fragment.inside(i / kWidth)) {
        FUSEWISE_UNROLL(s, F::kSums) shares[s][i % kShare] += terms[s];
      }
    }
  }

  FUSEWISE_INLINE S* sums_of(uint32_t row, uint32_t segment) const {
    return reinterpret_cast<S*>(args_.segment_sums) +
           (int64_t{row} * gridDim.y + segment) * F::kSums;
  }

  FUSEWISE_INLINE void reduce(S (&shares)[F::kSums][kShare], S* sums) {
    // Two sets, so that a warp may be a row ahead of the others.
    __shared__ S handed[2][F::kSums][kWarp];
    turn_ ^= 1;
    FUSEWISE_UNROLL(s, F::kSums) sums[s] = chunk_sum<kWidth>(shares[s], args_.config.lanes);
    if (args_.config.rows == 1) {
      FUSEWISE_UNROLL(s, F::kSums) sums[s] = block_allreduce(sums[s], handed[turn_][s], Plus{});
    }
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Start& start, const Fragment& fragment, const Held* held,
                            const Factors& factors) {
    S out[kOutputs][kHeld];
    F::with_constant_flags(options_, [&](const RowOptions<S>& options) {
      FUSEWISE_UNROLL(i, kHeld) {
        S y[kOutputs];
        F::outputs(held[i], factors, options, y);
        FUSEWISE_UNROLL(m, kOutputs) out[m][i] = y[m];
      }
    });
    FUSEWISE_UNROLL(m, kStored) {
      const int p = kInputs + m;
      if (Traits::kOutputsMayBeAbsent && operand(p).form == Form::Absent) continue;
      if (kLong || m != F::kEarlyOutput) store(start, fragment, p, out[m]);
    }
    FUSEWISE_UNROLL(c, kColumnSums) {
      FUSEWISE_UNROLL(i, kHeld) column_sums_[c][i] += out[kStored + c][i];
    }
    if constexpr (kLong) flush_column_sums(fragment);
  }

  FUSEWISE_INLINE void store(const Start& start, const Fragment& fragment, int p,
                             const S* values) const {
    Data::store(
        operand(p).dtype, [&](int u) { return fragment.address(start, p, u); },
        [&](int u) { return fragment.inside(u); }, values);
  }

  // Stores what needs no factors before the reduction, so that the two overlap.
  FUSEWISE_INLINE void emit_early(const Start& start, const Fragment& fragment,
                                  const Held* held) const {
    S out[kHeld];
    FUSEWISE_UNROLL(i, kHeld) out[i] = F::early_output(held[i]);
    store(start, fragment, kInputs + F::kEarlyOutput, out);
  }

  FUSEWISE_INLINE void prefetch_ahead(const Start& start) const {
    if constexpr (is_fixed(kStorage) && !kLong && kPrefetchedInputs<F> > 0) {
      // Each thread asks for one 32-byte sector, which is as much as it holds.
      const uint32_t column = min(uint32_t(thread_ * kHeld), uint32_t(args_.walk.width) - 1);
      FUSEWISE_UNROLL(n, kPrefetchedInputs<F>) {
        const uint32_t ahead = args_.rows_ahead * args_.walk.map.offset_calc.outer_stride[n];
        prefetch(operand(n).data +
                 (start.offset[0][n] + ahead + column * uint32_t(args_.walk.stride[n])));
      }
    }
  }

  FUSEWISE_INLINE void flush_column_sums(const Fragment& fragment) {
    FUSEWISE_UNROLL(c, kColumnSums) {
      const KernelOperand& partials = operand(kInputs + kStored + c);
      if (partials.form != Form::Absent) flush(fragment, partials, column_sums_[c]);
    }
  }

  // Moves the thread's sums to its block's slice of `partials`.
  FUSEWISE_INLINE void flush(const Fragment& fragment, const KernelOperand& partials,
                             S (&column_sums)[kHeld]) const {
    const RowLaunchConfig& config = args_.config;
    if (!kLong && config.rows > 1) {
      sum_lanes<tuning::kNarrowRowThreads>(column_sums, place_, config.rows, config.lanes);
    }
    S* const slice =
        reinterpret_cast<S*>(partials.data) + blockIdx.x * args_.walk.width + fragment.first();
    constexpr DType kPartial = kStorage == Storage::Any64 ? DType::Float64 : DType::Float32;
    FUSEWISE_UNROLL(u, Fragment::kPacks) {
      if (place_ != 0 || !fragment.inside(u)) continue;
      S* const sums = column_sums + u * kWidth;
      if (args_.accumulates) {
        uint32_t words[kWidth * sizeof(S) / 4];
        load_words<sizeof(words)>(reinterpret_cast<const char*>(slice + fragment.column(u)), words);
        FUSEWISE_UNROLL(i, kWidth) sums[i] += element<kPartial>(words, i);
      }
      store_pack<kPartial, kWidth>(reinterpret_cast<char*>(slice + fragment.column(u)), sums);
    }
    FUSEWISE_UNROLL(i, kHeld) column_sums[i] = 0;
  }

  const RowArguments<F>& args_;
  int thread_;     // Within its row.
  int place_ = 0;  // Of its row, within the block.
  RowOptions<S> options_;
  int turn_ = 0;  // Which set of `handed` this row uses.
  S column_sums_[std::max(kColumnSums, 1)][kHeld] = {};
};

// How many threads an SM must hold, which limits the registers of each.
constexpr int resident_threads(bool sums_columns, Length length, int variant) {
  if (sums_columns && length == Length::Held) {
    return tuning::column_sum_threads(is_fixed(kVariants[variant].storage));
  }
  return std::max<int>(tuning::kLongRowThreads, tuning::kLongestHeldRow / kMostHeld);
}

template <class F, int kVariant, Length kLength>
__global__ void __launch_bounds__(resident_threads(math::RowTraits<F>::kColumnSums > 0, kLength,
                                                   kVariant))
    row_kernel(const __grid_constant__ RowArguments<F> args) {
  RowThread<F, kVariant, kLength>(args).run();
}

}  // namespace fusewise::cuda
