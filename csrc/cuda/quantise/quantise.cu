// The quantising pipelines: one kernel for given scales and for groups, and one for whole rows.
#include "cuda/quantise/quant_stages.cuh"

#include <algorithm>

#include "cuda/common/operand_binder.h"
#include "cuda/common/split.h"
#include "cuda/engine.h"
#include "cuda/quantise/multi_row.cuh"

namespace fusewise::cuda {
namespace {

// A block of 1,024 threads leaves each 64 registers. That is enough only for wide packs of one
// dtype, or of a gate, whose threads hold a single share.
constexpr int most_row_threads(int inputs, int variant) {
  const auto [storage, width, paired] = kVariants[variant];
  return width > 2 && (is_fixed(storage) || inputs == 2) ? 1024 : 512;
}

struct Larger {
  FUSEWISE_INLINE float operator()(float a, float b) const { return math::larger(a, b); }
};

// A flat grid of teams, each with a few chunks of one row. A chunk is a group.
template <int kInputs, int kVariant, bool kFastPath>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    group_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant, kFastPath>;
  const int lane = threadIdx.x & (args.lanes - 1);
  const int lane_bits = __ffs(args.lanes) - 1;
  const uint32_t team =
      blockIdx.x * (tuning::kQuantThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const uint32_t row = divide(team, args.fragments);
  const bool live = row < args.walk.map.offset_calc.count;
  const auto first_group =
      typename Thread::Fragment::Column(team - row * args.fragments.value) * Thread::kShares;
  const typename Thread::Fragment fragment(args.walk, first_group * kShare << lane_bits, lane,
                                           args.lanes, args.lanes);
  const Thread thread(args, row);
  const DType dtype = thread.operand(Thread::kOutputOperand).dtype;

  wait_for_inputs<Thread::kOperands>(args);
  if (!kFastPath && live && args.rows_ahead < args.walk.map.offset_calc.count - row) {
    thread.prefetch_inputs(fragment, args.rows_ahead);
  }
  typename Thread::Epilogue epilogue;
  thread.request(fragment, epilogue);
  typename Thread::S z[1][Thread::kCount];
  thread.evaluate(fragment, z);
  if (!args.finds_scales) {
    if (live) thread.store_with_scale(fragment, epilogue, z[0]);
    return;
  }
  float q[Thread::kCount];
  FUSEWISE_UNROLL(s, Thread::kShares) {
    const float amax =
        warp_allreduce(Thread::largest_magnitude(fragment, z[0], s), args.lanes, Larger{});
    const math::DynamicScale<float> found(amax, dtype, args.options);
    if (live && lane == 0 && fragment.inside(s * Thread::Fragment::kPacksInShare)) {
      thread.scale(first_group + s) = found.scale;
    }
    FUSEWISE_UNROLL(i, kShare) q[s * kShare + i] = float(z[0][s * kShare + i]) * found.inverse;
  }
  if (live) thread.store_bytes(fragment, q);
}

// A block for each row, which waits in shared memory for its scale. One too long for that is
// computed twice.
template <int kInputs, int kVariant, bool kFastPath>
__global__ void __launch_bounds__(most_row_threads(kInputs, kVariant))
    row_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant, kFastPath>;
  using Column = typename Thread::Fragment::Column;
  constexpr int kQuads = Thread::kCount / 4;
  extern __shared__ float4 kept[];
  __shared__ float handed[kWarp];
  const Thread thread(args, blockIdx.x);
  const auto width = Column(args.walk.width);
  const int step = blockDim.x * Thread::kCount;
  const bool keeps_row = kFastPath || args.keeps_row;
  const auto fragment_at = [&](Column first) {
    return typename Thread::Fragment(args.walk, first, threadIdx.x, blockDim.x, kWarp);
  };

  wait_for_inputs<Thread::kOperands>(args);
  float amax = 0;
  float inverse = 0;
  // One loop for both passes, so that the formulas are compiled once.
#pragma unroll(kFastPath ? 2 : 1)
  for (int pass = 0; pass < 2; ++pass) {
    float4* place = kept + threadIdx.x;
#pragma unroll 1
    for (Column first = 0; first < width; first += step, place += step / 4) {
      const auto fragment = fragment_at(first);
      typename Thread::S z[1][Thread::kCount];
      float q[Thread::kCount];
      if (pass == 0 || !keeps_row) {
        if (!kFastPath && first + step < width) thread.prefetch_inputs(fragment_at(first + step));
        thread.evaluate(fragment, z);
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] = float(z[0][i]);
      } else {
        FUSEWISE_UNROLL(j, kQuads) {
          const float4 four = place[j * blockDim.x];
          memcpy(q + 4 * j, &four, sizeof(four));
        }
      }
      if (pass == 1) {
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] *= inverse;
        thread.store_bytes(fragment, q);
        continue;
      }
      FUSEWISE_UNROLL(s, Thread::kShares) {
        amax = math::larger(amax, Thread::largest_magnitude(fragment, z[0], s));
      }
      if (!keeps_row) continue;
      FUSEWISE_UNROLL(j, kQuads) {
        place[j * blockDim.x] = {q[4 * j], q[4 * j + 1], q[4 * j + 2], q[4 * j + 3]};
      }
    }
    if (pass == 1) break;
    amax = block_allreduce(warp_allreduce(amax, kWarp, Larger{}), handed, Larger{});
    const math::DynamicScale<float> found(amax, thread.operand(Thread::kOutputOperand).dtype,
                                          args.options);
    if (threadIdx.x == 0) thread.scale(0) = found.scale;
    inverse = found.inverse;
  }
}

constexpr bool has_fast_path(int variant) {
  return is_fixed(kVariants[variant].storage) && !kVariants[variant].paired;
}

template <int kInputs, bool kFastPath>
const void* kernel_for(bool whole_rows, int variant) {
  constexpr bool kPairs = kInputs == 2;
  static const ByVariant groups = by_variant<kPairs>([]<class V>(V) {
    constexpr bool kIsFastPath = kFastPath && has_fast_path(V::value);
    return &group_kernel<kInputs, V::value, kIsFastPath>;
  });
  static const ByVariant rows = by_variant<kPairs>([]<class V>(V) {
    constexpr bool kIsFastPath = kFastPath && has_fast_path(V::value);
    return &row_kernel<kInputs, V::value, kIsFastPath>;
  });
  return (whole_rows ? rows : groups)[variant];
}

bool fits_fast_path(const Plan& plan, const KernelOperand* input, int inputs, int variant) {
  for (int n = 0; n < inputs; ++n) {
    if (input[n].form != Form::Dense) return false;
  }
  return has_fast_path(variant) && !plan.has(slot::kBias) && !plan.has(slot::kShift) &&
         !plan.has(slot::kSmooth) && plan.options.limit_at == Limit::None &&
         !plan.options.has_offset;
}

OperandBinder bind_operands(const QuantPlan& plan, const Plan& subplan, int inputs) {
  OperandBinder binder;
  binder.add(slot::kInput, inputs, Role::Data, true);
  binder.add(slot::kBias, inputs, Role::Vector, true);
  binder.add(slot::kOutput, 1, Role::AnyResult);
  binder.add(slot::kColumnScale, inputs, Role::Vector, true);
  binder.add(slot::kScale, 2, Role::Elementwise);
  binder.add(slot::kShift, 2, Role::Vector);
  binder.fit(subplan, plan.pairing(), {.widest = is_small(plan) ? kWidestPack / 2 : kWidestPack});
  return binder;
}

int inputs_of(const Plan& plan) { return plan.formula.family == Family::Gated ? 2 : 1; }

// How many elements a thread holds.
int held_by(const Plan& plan, bool fast_path) {
  if (plan.precision == Precision::Double) return kShare;
  return kShare * tuning::quant_shares(inputs_of(plan), fast_path);
}

// Without shared memory where a row does not fit it.
Grid grid_for_rows(const Plan& plan, const QuantArguments& args, int variant, bool fast_path) {
  const int held = held_by(plan, fast_path);
  const int most_threads = most_row_threads(inputs_of(plan), variant);
  const int64_t rows = args.walk.map.offset_calc.count;
  const int64_t width = args.walk.width;
  // A long row fills shared memory, so an SM holds few blocks and each needs more threads. So does
  // a block that has an SM to itself.
  const int64_t usual =
      std::max<int64_t>(tuning::kQuantRowThreads, width / tuning::quant_row_elements(fast_path));
  const int64_t most = rows <= multiprocessors()
                           ? most_threads
                           : std::min<int64_t>(usual / kWarp * kWarp, most_threads);
  const int64_t passes = ceil_div(width, most * held);
  const int threads = int(ceil_div(width, passes * held * kWarp) * kWarp);
  const size_t bytes = ceil_div(width, threads * held) * threads * held * sizeof(float);
  return {rows, 1, threads, bytes <= most_shared_bytes() ? bytes : 0};
}

Grid grid_for_groups(const QuantPlan& plan, QuantArguments& args, int held, int pack) {
  args.lanes = lanes_covering(plan.scaling == Scaling::ByGroup ? plan.group_size : args.walk.width);
  // Where chunks are no groups, short ones waste less at the end of a row.
  if (plan.scaling == Scaling::Given && pack >= 4) args.lanes = std::min(args.lanes, kWarp / 2);
  const int64_t fragments = ceil_div(args.walk.width, args.lanes * held);
  const int64_t row_bytes =
      args.walk.width * size_of(plan.operand[slot::kInput].dtype) * inputs_of(plan);
  args.rows_ahead =
      args.walk.map.offset_calc.inner_axes == 0 ? tuning::rows_ahead(row_bytes) : UINT32_MAX;
  args.fragments = IntDivider::of(uint32_t(fragments));
  return {ceil_div(fragments * args.walk.map.offset_calc.count * args.lanes, tuning::kQuantThreads),
          1, tuning::kQuantThreads};
}

bool prefers_fast_path(const Plan& plan, const QuantArguments& args, int variant, bool whole_rows) {
  // The fast path cannot compute a row twice, so the row must fit shared memory.
  if (whole_rows) return grid_for_rows(plan, args, variant, true).shared_bytes > 0;
  // A gate's fast path gives a thread more elements, which slows a small call.
  return inputs_of(plan) == 1 || plan.elements() > tuning::kSmallElements;
}

}  // namespace

void launch_quantise(const QuantPlan& plan, Stream stream) {
  const int inputs = inputs_of(plan);
  const bool whole_rows = plan.scaling == Scaling::ByRow && plan.dim[0].size > kWarp * kShare;

  for_each_run_of_rows(plan, [&](const Plan& subplan) {
    const OperandBinder binder = bind_operands(plan, subplan, inputs);
    QuantArguments args{};
    binder.fill(subplan, args.walk);
    args.act = first_act_like(plan.formula.row);
    args.dequantises = plan.operand[slot::kInput].dtype == DType::Int32;
    for (int n = 0; n < inputs && args.dequantises; ++n) {
      args.walk.map.operand[n].dtype = DType::Float32;
    }
    args.finds_scales = plan.scaling != Scaling::Given;
    args.options = plan.quant_options;

    const bool fast_call = fits_fast_path(subplan, args.walk.map.operand, inputs, binder.variant());
    const auto try_multi_row = inputs == 1 ? launch_multi_row<1> : launch_multi_row<2>;
    if (try_multi_row(plan, binder, fast_call, args, stream)) return;
    const bool fast_path = fast_call && prefers_fast_path(plan, args, binder.variant(), whole_rows);
    const Grid grid = whole_rows
                          ? grid_for_rows(plan, args, binder.variant(), fast_path)
                          : grid_for_groups(plan, args, held_by(plan, fast_path), binder.width());
    args.keeps_row = grid.shared_bytes > 0;
    args.walk.map.launch_dependents = grid.launches_dependents();
    const auto find = inputs == 1 ? (fast_path ? kernel_for<1, true> : kernel_for<1, false>)
                                  : (fast_path ? kernel_for<2, true> : kernel_for<2, false>);
    launch(find(whole_rows, binder.variant()), grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
