// The row engine: the norms and normalize_sum, forward and backward.
#include "cuda/primitives.cuh"

#include <algorithm>

#include "cuda/engine.h"

#include "cuda/pieces.h"
#include "cuda/ports.h"
#include "cuda/span.cuh"
#include "math/approximate.h"
#include "math/exact.h"
#include "math/rows.h"

namespace fusewise::cuda {
namespace {

constexpr int kHeld = tuning::kRowShares * kShare;

// How threads share rows. It depends on the width alone, and so does the order of a row's sum.
struct Crew {
  int lanes;
  int threads;  // For one row.
  int rows;     // Of a block.

  static Crew of(int64_t width) {
    if (width > tuning::kLongestHeldRow) return {kWarp, tuning::kLongRowThreads, 1};
    const int64_t wanted = ceil_div(width, kHeld);
    if (wanted > kWarp) return {kWarp, int(ceil_div(wanted, kWarp) * kWarp), 1};
    const int lanes = power_of_two_covering(wanted, kWarp);
    return {lanes, lanes, tuning::kNarrowRowThreads / lanes};
  }
};

// Ports: inputs, then outputs.
struct RowArguments {
  RowWalk walk;
  Crew crew;
  bool accumulates;  // Column sums are added to what their slice holds.

  uint32_t rows_ahead;
  float per_column32;
  double per_column64;
  RowOptions<float> options32;
  RowOptions<double> options64;
};

template <class F, int kVariant, bool kLong>
class RowThread {
 public:
  FUSEWISE_INLINE explicit RowThread(const RowArguments& args) : args_(args) {
    if (args.crew.rows > 1) {
      thread_ = threadIdx.x & (args.crew.lanes - 1);
      place_ = threadIdx.x >> (__ffs(args.crew.lanes) - 1);
    } else {
      thread_ = threadIdx.x;
    }
    if constexpr (kStorage == Storage::Any64) {
      options_ = args.options64;
    } else {
      options_ = args.options32;
    }
    if constexpr (is_fixed(kStorage)) options_.dtype = dtype_of(kStorage);
  }

  FUSEWISE_INLINE void run() {
    const uint32_t rows = args_.walk.map.indexer.count;
    const uint32_t step = gridDim.x * args_.crew.rows;
    uint32_t first = blockIdx.x * args_.crew.rows;
    if constexpr (F::kSumsColumns) {
      for (; first < rows; first += step) {
        if (!kLong && args_.crew.rows == 1 && first + step < rows) prefetch_row(first + step);
        run_row(first + place_);
      }
      if (!kLong) flush_column_sums(part(0));
    } else {
      if (kData == 1 && !kLong && args_.rows_ahead < rows - first) {
        prefetch_row(first + args_.rows_ahead + place_);
      }
      run_row(first + place_);
    }
  }

 private:
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  static constexpr int kData = F::kInputs - (F::kWeighted ? 1 : 0);
  static constexpr int kStored = F::kOutputs - (F::kSumsColumns ? 1 : 0);
  static constexpr int kSumPort = F::kInputs + kStored;
  using S = Scalar<kStorage>;
  using M = std::conditional_t<kStorage == Storage::Any64, math::Exact<double, math::Libm>,
                               math::Approximate<float, math::Full>>;
  using Part = Span<kWidth, tuning::kRowShares>;
  using Start = RowStart<kSumPort>;
  using Held = typename F::template Held<S>;
  using Data = Tile<kStorage, kWidth, Part::kPacks>;

  FUSEWISE_INLINE const Port& port(int p) const { return args_.walk.map.port[p]; }

  FUSEWISE_INLINE Part part(int64_t first) const {
    return Part(args_.walk, first, thread_, args_.crew.threads, kLong ? kWarp : args_.crew.lanes);
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_part(Body body) const {
    if constexpr (kLong) {
#pragma unroll 1
      for (typename Part::Column first = 0; first < args_.walk.width;
           first += tuning::kLongRowThreads * kHeld)
        body(part(first));
    } else {
      body(part(0));
    }
  }

  FUSEWISE_INLINE void run_row(uint32_t row) {
    const Start start(args_.walk, row);
    S shares[F::kSums][kShare];
    FUSEWISE_UNROLL(s, F::kSums) {
      FUSEWISE_UNROLL(i, kShare) shares[s][i] = -0.0F;
    }
    Held held[kHeld];
    for_each_part([&](const Part& span) {
      load(start, span, held);
      add_terms(span, held, shares);
    });
    const auto factors = row_factors(shares);
    if (row >= args_.walk.map.indexer.count) return;
    for_each_part([&](const Part& span) {
      if constexpr (kLong) load(start, span, held);
      emit(start, span, held, factors);
    });
  }

  FUSEWISE_INLINE void load(const Start& start, const Part& span, Held* held) const {
    Data data[kData];
    S in[F::kInputs][kHeld];
    FUSEWISE_UNROLL(n, kData) {
      if (n > 0) data[n].announce(port(n), [&](int u) { return span.address(start, n, u); });
    }
    FUSEWISE_UNROLL(n, kData) {
      data[n].fetch_or_zero(port(n), [&](int u) { return span.address(start, n, u); });
    }
    if constexpr (F::kWeighted) {
      Tile<any_dtype(kStorage), kWidth, Part::kPacks>::load(
          port(kData), [&](int u) { return span.address(start, kData, u); }, in[kData]);
    }
    FUSEWISE_UNROLL(n, kData) data[n].decode_or_zero(port(n), in[n]);
    FUSEWISE_UNROLL(i, kHeld) {
      S x[F::kInputs];
      FUSEWISE_UNROLL(n, F::kInputs) x[n] = in[n][i];
      held[i] = F::template hold<M>(x, options_);
    }
  }

  FUSEWISE_INLINE void add_terms(const Part& span, const Held* held,
                                 S (&shares)[F::kSums][kShare]) const {
    FUSEWISE_UNROLL(i, kHeld) {
      S terms[F::kSums];
      F::terms(held[i], terms);
      if (span.inside(i / kWidth)) {
        FUSEWISE_UNROLL(s, F::kSums) shares[s][i % kShare] += terms[s];
      }
    }
  }

  FUSEWISE_INLINE auto row_factors(S (&shares)[F::kSums][kShare]) {
    // Two sets, so that a warp may be a row ahead of the others.
    __shared__ S handed[2][F::kSums][kWarp];
    turn_ ^= 1;
    S sums[F::kSums];
    FUSEWISE_UNROLL(s, F::kSums) sums[s] = chunk_sum<kWidth>(shares[s], args_.crew.lanes);
    if (args_.crew.rows == 1) {
      FUSEWISE_UNROLL(s, F::kSums) sums[s] = across_warps(sums[s], handed[turn_][s], Plus{});
    }
    return F::template factors<M>(
        sums, kStorage == Storage::Any64 ? S(args_.per_column64) : S(args_.per_column32), options_);
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Start& start, const Part& span, const Held* held,
                            const Factors& factors) {
    S out[F::kOutputs][kHeld];
    // One branch for all elements.
    const auto compute = [&](bool rounds) {
      RowOptions<S> options = options_;
      options.rounds_before_weight = rounds;
      FUSEWISE_UNROLL(i, kHeld) {
        S y[F::kOutputs];
        F::outputs(held[i], factors, options, y);
        FUSEWISE_UNROLL(m, F::kOutputs) out[m][i] = y[m];
      }
    };
    F::kWeighted&& options_.rounds_before_weight ? compute(true) : compute(false);
    FUSEWISE_UNROLL(m, kStored) {
      const int p = F::kInputs + m;
      if (F::kSumsColumns && port(p).form == Form::Absent) continue;
      Data::store(
          port(p).dtype, [&](int u) { return span.address(start, p, u); },
          [&](int u) { return span.inside(u); }, out[m]);
    }
    if constexpr (F::kSumsColumns) {
      FUSEWISE_UNROLL(i, kHeld) column_sums_[i] += out[kStored][i];
      if (kLong) flush_column_sums(span);
    }
  }

  // With more than two 16-bit inputs, too much would be on its way at once.
  FUSEWISE_INLINE void prefetch_row(uint32_t row) const {
    if constexpr (is_fixed(kStorage)) {
      const Start start(args_.walk, row);
      const Part span = part(0);
      FUSEWISE_UNROLL(n, kData > 1 ? 2 : 1) {
        if (port(n).form < Form::Dense) continue;
        FUSEWISE_UNROLL(u, Part::kPacks) prefetch(span.address(start, n, u));
      }
    }
  }

  FUSEWISE_INLINE void flush_column_sums(const Part& span) {
    if (port(kSumPort).form == Form::Absent) return;
    const Crew& crew = args_.crew;
    if (!kLong && crew.rows > 1) {
      sum_lanes<tuning::kNarrowRowThreads>(column_sums_, place_, crew.rows, crew.lanes);
    }
    S* const slice =
        reinterpret_cast<S*>(port(kSumPort).data) + blockIdx.x * args_.walk.width + span.first();
    constexpr DType kPartial = kStorage == Storage::Any64 ? DType::Float64 : DType::Float32;
    FUSEWISE_UNROLL(u, Part::kPacks) {
      if (place_ != 0 || !span.inside(u)) continue;
      S* const sums = column_sums_ + u * kWidth;
      if (args_.accumulates) {
        uint32_t words[kWidth * sizeof(S) / 4];
        load_words<sizeof(words)>(reinterpret_cast<const char*>(slice + span.column(u)), words);
        FUSEWISE_UNROLL(i, kWidth) sums[i] += element<kPartial>(words, i);
      }
      store_pack<kPartial, kWidth>(reinterpret_cast<char*>(slice + span.column(u)), sums);
    }
    FUSEWISE_UNROLL(i, kHeld) column_sums_[i] = 0;
  }

  const RowArguments& args_;
  int thread_;     // Within its row.
  int place_ = 0;  // Of its row, within the block.
  RowOptions<S> options_;
  int turn_ = 0;
  S column_sums_[kHeld] = {};
};

constexpr int kMostThreads =
    std::max<int>(tuning::kLongRowThreads, tuning::kLongestHeldRow / kHeld);

template <class F, int kVariant, bool kLong>
__global__ void __launch_bounds__(kMostThreads)
    row_kernel(const __grid_constant__ RowArguments args) {
  RowThread<F, kVariant, kLong> thread(args);
  wait_for_inputs(args.walk.map.release_early);
  thread.run();
}

template <class F, bool kLong>
const void* kernel_for(int variant) {
  static const ByVariant kernels =
      by_variant([](auto v) { return &row_kernel<F, decltype(v)::value, kLong>; });
  return kernels[variant];
}

bool is_long(const Plan& plan) { return plan.dim[0].size > tuning::kLongestHeldRow; }

struct RowLaunch {
  template <class F>
  static void visit(const RowPlan& plan, const Plan& piece, Stream stream) {
    const int data = F::kInputs - (F::kWeighted ? 1 : 0);
    Ports ports;
    ports.add(slot::kInput, data, Role::Data);
    ports.add(slot::kInput + data, F::kInputs - data, Role::Vector);
    ports.add(slot::kOutput, F::kOutputs - (F::kSumsColumns ? 1 : 0), Role::Result);
    if (F::kSumsColumns) ports.add(slot::kSum, 1, Role::Loose);
    ports.fit(piece);

    RowArguments args{};
    ports.fill(piece, args.walk);
    args.crew = Crew::of(args.walk.width);
    args.accumulates = accumulates(plan, piece);

    args.rows_ahead =
        tuning::rows_ahead(args.walk.width * size_of(plan.operand[slot::kInput].dtype));
    args.per_column64 = 1 / double(args.walk.width);
    args.per_column32 = float(args.per_column64);
    args.options32 = plan.row_options.as<float>();
    args.options64 = plan.row_options;
    const int64_t blocks =
        plan.has(slot::kSum) ? plan.slices : ceil_div(args.walk.map.indexer.count, args.crew.rows);
    const Grid grid{blocks, 1, args.crew.threads * args.crew.rows};
    args.walk.map.release_early = grid.releases_early();
    launch((is_long(plan) ? kernel_for<F, true> : kernel_for<F, false>)(ports.variant()), grid,
           &args, stream);
  }

  static bool accumulates(const RowPlan& plan, const Plan& piece) {
    return plan.has(slot::kSum) && (piece.elements() < plan.elements() || is_long(plan));
  }
};

}  // namespace

int64_t count_row_slices(const RowPlan& plan) {
  const Crew crew = Crew::of(plan.dim[0].size);
  const int64_t blocks = ceil_div(plan.elements() / plan.dim[0].size, crew.rows);
  const int64_t resident = int64_t{multiprocessors()} *
                           std::max(1, tuning::kColumnSumThreads / (crew.threads * crew.rows));
  // Each takes as many rows as the next, or nearly.
  return ceil_div(blocks, ceil_div(blocks, resident));
}

void launch_rows(const RowPlan& plan, Stream stream) {
  bool first = true;
  for_each_run_of_rows(plan, [&](const Plan& piece) {
    if (std::exchange(first, false) && RowLaunch::accumulates(plan, piece)) {
      const Operand& partials = plan.operand[slot::kSum];
      fill_with_zeros(partials.data, plan.slices * plan.dim[0].size * size_of(partials.dtype),
                      stream);
    }
    math::visit_row_formula<RowLaunch>(plan.row_formula, plan, piece, stream);
  });
}

}  // namespace fusewise::cuda
