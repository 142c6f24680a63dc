// The row engine: the norms and normalize_sum, forward and backward.
#include "cuda/common/precision.cuh"

#include <algorithm>

#include "cuda/common/operand_binder.h"
#include "cuda/common/row_fragment.cuh"
#include "cuda/common/split.h"
#include "cuda/engine.h"
#include "math/rows.h"

namespace fusewise::cuda {
namespace {

// Tiny rows are one thread's share. Held rows fit the registers of a block; long ones do not.
enum class Length { Tiny, Held, Long };

constexpr Length length_of(int64_t width) {
  if (width <= kShare) return Length::Tiny;
  return width <= tuning::kLongestHeldRow ? Length::Held : Length::Long;
}

constexpr int kMostHeld = tuning::kRowShares * kShare;  // Elements of a thread.

// How threads share rows. It depends on the width alone, and so does the order of a row's sum.
struct RowLaunchConfig {
  int lanes;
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

// Operands: inputs, then outputs.
struct RowArguments {
  RowWalk walk;
  RowLaunchConfig config;
  bool accumulates;     // Column sums are added to what their slice holds.
  uint32_t rows_ahead;  // To prefetch; more than there are, for none.
  float per_column32;
  double per_column64;
  RowOptions<float> options32;
  RowOptions<double> options64;
};

template <class F, int kVariant, Length kLength>
class RowThread {
 public:
  FUSEWISE_INLINE explicit RowThread(const RowArguments& args) : args_(args) {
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
    wait_for_inputs<F::kInputs + F::kOutputs>(args_);
    while (true) {
      const uint32_t row = first + place_;
      if (row < rows && args_.rows_ahead < rows - row) prefetch_ahead(start);
      run_row(start, row < rows);
      first += gridDim.x * args_.config.rows;
      if (!F::kSumsColumns || first >= rows) break;
      start = Start(args_.walk, first + place_);
    }
    if constexpr (F::kSumsColumns && !kLong) flush_column_sums(fragment_at(0));
  }

 private:
  static constexpr bool kLong = kLength == Length::Long;
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  static constexpr int kData = F::kInputs - (F::kWeighted ? 1 : 0);
  static constexpr int kStored = F::kOutputs - (F::kSumsColumns ? 1 : 0);
  static constexpr int kSumOperand = F::kInputs + kStored;
  using S = Scalar<kStorage>;
  using M = FullMath<kStorage>;
  using Fragment = RowFragment<kWidth, kLength == Length::Tiny ? 1 : tuning::kRowShares>;
  static constexpr int kHeld = Fragment::kCount;
  using Start = RowStart<kSumOperand>;
  using Held = typename F::template Held<S>;
  using Data = Tile<kStorage, kWidth, Fragment::kPacks>;

  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE Fragment fragment_at(int64_t first) const {
    return Fragment(args_.walk, first, thread_, args_.config.threads,
                    kLong ? kWarp : args_.config.lanes);
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_fragment(Body body) const {
    if constexpr (kLong) {
#pragma unroll 1
      for (typename Fragment::Column first = 0; first < args_.walk.width;
           first += tuning::kLongRowThreads * kHeld)
        body(fragment_at(first));
    } else {
      body(fragment_at(0));
    }
  }

  FUSEWISE_INLINE void run_row(const Start& start, bool live) {
    S shares[F::kSums][kShare];
    FUSEWISE_UNROLL(s, F::kSums) {
      FUSEWISE_UNROLL(i, kShare) shares[s][i] = -0.0F;
    }
    Held held[kHeld];
    for_each_fragment([&](const Fragment& fragment) {
      load(start, fragment, held);
      add_terms(fragment, held, shares);
    });
    if constexpr (!kLong && F::kEarlyOutput >= 0) {
      if (live) emit_early(start, fragment_at(0), held);
    }
    const auto factors = row_factors(shares);
    if (!live) return;
    for_each_fragment([&](const Fragment& fragment) {
      if constexpr (kLong) load(start, fragment, held);
      emit(start, fragment, held, factors);
    });
  }

  FUSEWISE_INLINE void load(const Start& start, const Fragment& fragment, Held* held) const {
    Data data[kData];
    S in[F::kInputs][kHeld];
    FUSEWISE_UNROLL(n, kData) {
      if (n > 0)
        data[n].prefetch_if_unaligned(operand(n),
                                      [&](int u) { return fragment.address(start, n, u); });
    }
    FUSEWISE_UNROLL(n, kData) {
      data[n].fetch_or_zero(operand(n), [&](int u) { return fragment.address(start, n, u); });
    }
    if constexpr (F::kWeighted) {
      Tile<any_dtype(kStorage), kWidth, Fragment::kPacks>::load(
          operand(kData), [&](int u) { return fragment.address(start, kData, u); }, in[kData],
          /*in_loop=*/kLong || F::kSumsColumns);
    }
    FUSEWISE_UNROLL(n, kData) data[n].decode_or_zero(operand(n), in[n]);
    FUSEWISE_UNROLL(i, kHeld) {
      S x[F::kInputs];
      FUSEWISE_UNROLL(n, F::kInputs) x[n] = in[n][i];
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

  FUSEWISE_INLINE auto row_factors(S (&shares)[F::kSums][kShare]) {
    // Two sets, so that a warp may be a row ahead of the others.
    __shared__ S handed[2][F::kSums][kWarp];
    turn_ ^= 1;
    S sums[F::kSums];
    FUSEWISE_UNROLL(s, F::kSums) sums[s] = chunk_sum<kWidth>(shares[s], args_.config.lanes);
    if (args_.config.rows == 1) {
      FUSEWISE_UNROLL(s, F::kSums) sums[s] = block_allreduce(sums[s], handed[turn_][s], Plus{});
    }
    const S per_column = in_precision<kStorage>(args_.per_column32, args_.per_column64);
    return F::template factors<M>(sums, per_column, options_);
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Start& start, const Fragment& fragment, const Held* held,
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
    if (F::kWeighted && options_.rounds_before_weight) {
      compute(true);
    } else {
      compute(false);
    }
    FUSEWISE_UNROLL(m, kStored) {
      const int p = F::kInputs + m;
      if (F::kSumsColumns && operand(p).form == Form::Absent) continue;
      if (kLong || m != F::kEarlyOutput) store(start, fragment, p, out[m]);
    }
    if constexpr (F::kSumsColumns) {
      FUSEWISE_UNROLL(i, kHeld) column_sums_[i] += out[kStored][i];
      if (kLong) flush_column_sums(fragment);
    }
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
    FUSEWISE_UNROLL(i, kHeld) {
      S y[F::kOutputs];
      F::outputs(held[i], S(0), options_, y);
      out[i] = y[F::kEarlyOutput];
    }
    store(start, fragment, F::kInputs + F::kEarlyOutput, out);
  }

  // One or two 16-bit inputs are too few bytes on their way to keep memory busy.
  FUSEWISE_INLINE void prefetch_ahead(const Start& start) const {
    if constexpr (is_fixed(kStorage) && !kLong && (kData == 1 || F::kSumsColumns)) {
      // A thread's elements would fill one 32-byte sector.
      const uint32_t column = min(uint32_t(thread_ * kHeld), uint32_t(args_.walk.width) - 1);
      FUSEWISE_UNROLL(n, kData > 1 ? 2 : 1) {
        const uint32_t ahead = args_.rows_ahead * args_.walk.map.offset_calc.outer_stride[n];
        prefetch(operand(n).data +
                 (start.offset[0][n] + ahead + column * uint32_t(args_.walk.stride[n])));
      }
    }
  }

  FUSEWISE_INLINE void flush_column_sums(const Fragment& fragment) {
    if (operand(kSumOperand).form == Form::Absent) return;
    const RowLaunchConfig& config = args_.config;
    if (!kLong && config.rows > 1) {
      sum_lanes<tuning::kNarrowRowThreads>(column_sums_, place_, config.rows, config.lanes);
    }
    S* const slice = reinterpret_cast<S*>(operand(kSumOperand).data) +
                     blockIdx.x * args_.walk.width + fragment.first();
    constexpr DType kPartial = kStorage == Storage::Any64 ? DType::Float64 : DType::Float32;
    FUSEWISE_UNROLL(u, Fragment::kPacks) {
      if (place_ != 0 || !fragment.inside(u)) continue;
      S* const sums = column_sums_ + u * kWidth;
      if (args_.accumulates) {
        uint32_t words[kWidth * sizeof(S) / 4];
        load_words<sizeof(words)>(reinterpret_cast<const char*>(slice + fragment.column(u)), words);
        FUSEWISE_UNROLL(i, kWidth) sums[i] += element<kPartial>(words, i);
      }
      store_pack<kPartial, kWidth>(reinterpret_cast<char*>(slice + fragment.column(u)), sums);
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

// How many threads an SM must hold, which limits the registers of each.
constexpr int resident_threads(bool sums_columns, Length length, int variant) {
  if (sums_columns && length == Length::Held) {
    return tuning::column_sum_threads(is_fixed(kVariants[variant].storage));
  }
  return std::max<int>(tuning::kLongRowThreads, tuning::kLongestHeldRow / kMostHeld);
}

template <class F, int kVariant, Length kLength>
__global__ void __launch_bounds__(resident_threads(F::kSumsColumns, kLength, kVariant))
    row_kernel(const __grid_constant__ RowArguments args) {
  RowThread<F, kVariant, kLength>(args).run();
}

template <class F, Length kLength>
const void* kernel_for(int variant) {
  static const ByVariant kernels = by_variant([]<class V>(V) {
    // Only a router's weights have tiny rows, and in float32 they gain nothing.
    constexpr bool kMayBeTiny = !F::kWeighted && is_fixed(kVariants[V::value].storage);
    constexpr Length kChosen = kLength == Length::Tiny && !kMayBeTiny ? Length::Held : kLength;
    return &row_kernel<F, V::value, kChosen>;
  });
  return kernels[variant];
}

template <class F>
const void* kernel_for(Length length, int variant) {
  if (length == Length::Tiny) return kernel_for<F, Length::Tiny>(variant);
  return length == Length::Long ? kernel_for<F, Length::Long>(variant)
                                : kernel_for<F, Length::Held>(variant);
}

struct RowLaunch {
  template <class F>
  static void visit(const RowPlan& plan, const Plan& subplan, Stream stream) {
    const int data = F::kInputs - (F::kWeighted ? 1 : 0);
    OperandBinder binder;
    binder.add(slot::kInput, data, Role::Data);
    binder.add(slot::kInput + data, F::kInputs - data, Role::Vector);
    binder.add(slot::kOutput, F::kOutputs - (F::kSumsColumns ? 1 : 0), Role::Result);
    if (F::kSumsColumns) binder.add(slot::kSum, 1, Role::Elementwise);
    binder.fit(subplan);

    RowArguments args{};
    binder.fill(subplan, args.walk);
    args.config = RowLaunchConfig::of(args.walk.width);
    args.accumulates = accumulates(plan, subplan);
    args.per_column64 = 1 / double(args.walk.width);
    args.per_column32 = float(args.per_column64);
    args.options32 = plan.row_options.as<float>();
    args.options64 = plan.row_options;
    const int64_t all_blocks = ceil_div(args.walk.map.offset_calc.count, args.config.rows);
    const int64_t blocks = plan.has(slot::kSum) ? plan.slices : all_blocks;
    const Grid grid{blocks, 1, args.config.threads * args.config.rows};
    // Blocks that take many rows in turn run too long for that.
    args.walk.map.launch_dependents = grid.launches_dependents() && blocks == all_blocks;
    args.rows_ahead = rows_ahead(subplan, args, F::kSumsColumns, blocks);
    launch(kernel_for<F>(length_of(args.walk.width), binder.variant()), grid, &args, stream);
  }

  static uint32_t rows_ahead(const Plan& subplan, const RowArguments& args, bool norm_backward,
                             int64_t blocks) {
    const bool lacks_input = norm_backward && !subplan.has(slot::kInput + 1);
    if (lacks_input || args.walk.map.offset_calc.inner_axes > 0) return UINT32_MAX;
    // A block that takes many rows in turn prefetches its own next one.
    if (subplan.has(slot::kSum)) return args.config.rows == 1 ? uint32_t(blocks) : UINT32_MAX;
    const int64_t row_bytes = args.walk.width * size_of(subplan.operand[slot::kInput].dtype);
    return tuning::rows_ahead(norm_backward ? 2 * row_bytes : row_bytes);
  }

  static bool accumulates(const RowPlan& plan, const Plan& subplan) {
    return plan.has(slot::kSum) &&
           (subplan.elements() < plan.elements() || length_of(plan.dim[0].size) == Length::Long);
  }
};

}  // namespace

int64_t count_row_slices(const RowPlan& plan) {
  const RowLaunchConfig config = RowLaunchConfig::of(plan.dim[0].size);
  const int64_t blocks = ceil_div(plan.elements() / plan.dim[0].size, config.rows);
  const int threads = tuning::column_sum_threads(size_of(plan.operand[slot::kInput].dtype) == 2);
  const int64_t resident =
      int64_t{multiprocessors()} * std::max(1, threads / (config.threads * config.rows));
  // Each takes as many rows as the next, or nearly.
  return ceil_div(blocks, ceil_div(blocks, resident));
}

void launch_rows(const RowPlan& plan, Stream stream) {
  bool first = true;
  for_each_run_of_rows(plan, [&](const Plan& subplan) {
    if (std::exchange(first, false) && RowLaunch::accumulates(plan, subplan)) {
      const Operand& partials = plan.operand[slot::kSum];
      fill_with_zeros(partials.data, plan.slices * plan.dim[0].size * size_of(partials.dtype),
                      stream);
    }
    math::visit_row_formula<RowLaunch>(plan.row_formula, plan, subplan, stream);
  });
}

}  // namespace fusewise::cuda
