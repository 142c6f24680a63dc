// The quantising pipelines: one kernel for given scales and for groups, and one for whole rows.
#include "cuda/quant_stages.cuh"

#include <algorithm>

#include "cuda/engine.h"
#include "cuda/pieces.h"
#include "cuda/ports.h"

namespace fusewise::cuda {
namespace {

// Only the kernels of one dtype get by with the registers of a full block.
constexpr int most_row_threads(int variant) {
  return is_fixed(kVariants[variant].storage) ? 1024 : 512;
}

struct Larger {
  FUSEWISE_INLINE float operator()(float a, float b) const { return math::larger(a, b); }
};

// A flat grid of teams, each with a few chunks of one row. A chunk is a group.
template <int kInputs, int kVariant>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    group_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant>;
  const int lane = threadIdx.x & (args.lanes - 1);
  const int lane_bits = __ffs(args.lanes) - 1;
  const uint32_t team =
      blockIdx.x * (tuning::kQuantThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const uint32_t row = divide(team, args.spans);
  const bool live = row < args.walk.map.indexer.count;
  const int64_t first_group = int64_t(team - row * args.spans.value) * Thread::kShares;
  const typename Thread::Part span(args.walk, first_group * kShare << lane_bits, lane, args.lanes,
                                   args.lanes);
  const Thread thread(args, row);
  const DType dtype = thread.port(Thread::kOutputPort).dtype;

  wait_for_inputs(args.walk.map.release_early);
  const float given = !args.finds_scales && is_quantised(dtype) ? thread.scale(0) : 1;
  typename Thread::S z[1][Thread::kCount];
  thread.evaluate(span, z);
  float q[Thread::kCount];
  if (args.finds_scales) {
    FUSEWISE_UNROLL(s, Thread::kShares) {
      const float amax =
          across_lanes(Thread::largest_magnitude(span, z[0], s), args.lanes, Larger{});
      const math::DynamicScale<float> found(amax, dtype, args.options);
      if (live && lane == 0 && span.inside(s * Thread::Part::kPacksInShare))
        thread.scale(first_group + s) = found.scale;
      FUSEWISE_UNROLL(i, kShare) q[s * kShare + i] = float(z[0][s * kShare + i]) * found.inverse;
    }
  } else {
    thread.shift_and_smooth(span, z[0]);
    if (!is_quantised(dtype)) {
      if (live) thread.store_floats(span, z[0]);
      return;
    }
    const float inverse = 1 / given;
    FUSEWISE_UNROLL(i, Thread::kCount) q[i] = float(z[0][i]) * inverse;
  }
  if (live) thread.store_bytes(span, q);
}

// A block for each row, which waits in shared memory for its scale. One too long for that is
// computed twice.
template <int kInputs, int kVariant>
__global__ void __launch_bounds__(most_row_threads(kVariant))
    row_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant>;
  constexpr int kQuads = Thread::kCount / 4;
  extern __shared__ float4 kept[];
  __shared__ float handed[kWarp];
  const Thread thread(args, blockIdx.x);
  const int step = blockDim.x * Thread::kCount;
  const auto part = [&](int64_t first) {
    return typename Thread::Part(args.walk, first, threadIdx.x, blockDim.x, kWarp);
  };
  const auto place = [&](int64_t first, int quad) {
    return kept + int(first) / 4 + quad * blockDim.x + threadIdx.x;
  };
  typename Thread::S z[1][Thread::kCount];

  wait_for_inputs(args.walk.map.release_early);
  float amax = 0;
#pragma unroll 1
  for (int64_t first = 0; first < args.walk.width; first += step) {
    const auto span = part(first);
    thread.evaluate(span, z);
    FUSEWISE_UNROLL(s, Thread::kShares)
    amax = math::larger(amax, Thread::largest_magnitude(span, z[0], s));
    if (!args.keeps_row) continue;
    FUSEWISE_UNROLL(j, kQuads) {
      const auto* four = z[0] + 4 * j;
      *place(first, j) = {float(four[0]), float(four[1]), float(four[2]), float(four[3])};
    }
  }
  amax = across_warps(across_lanes(amax, kWarp, Larger{}), handed, Larger{});
  const math::DynamicScale<float> found(amax, thread.port(Thread::kOutputPort).dtype, args.options);
  if (threadIdx.x == 0) thread.scale(0) = found.scale;

#pragma unroll 1
  for (int64_t first = 0; first < args.walk.width; first += step) {
    const auto span = part(first);
    if (args.keeps_row) {
      FUSEWISE_UNROLL(j, kQuads) {
        const float4 four = *place(first, j);
        z[0][4 * j] = four.x, z[0][4 * j + 1] = four.y, z[0][4 * j + 2] = four.z,
                 z[0][4 * j + 3] = four.w;
      }
    } else {
      thread.evaluate(span, z);
    }
    float q[Thread::kCount];
    FUSEWISE_UNROLL(i, Thread::kCount) q[i] = float(z[0][i]) * found.inverse;
    thread.store_bytes(span, q);
  }
}

template <int kInputs>
const void* kernel_for(bool whole_rows, int variant) {
  static const ByVariant kernels[2] = {
      by_variant < kInputs ==
          2 > ([](auto v) { return &group_kernel<kInputs, decltype(v)::value>; }),
      by_variant < kInputs ==
          2 > ([](auto v) { return &row_kernel<kInputs, decltype(v)::value>; })};
  return kernels[whole_rows][variant];
}

Ports ports_of(const QuantPlan& plan, const Plan& piece, int inputs) {
  Ports ports;
  ports.add(slot::kInput, inputs, Role::Data, true);
  ports.add(slot::kBias, inputs, Role::Vector, true);
  ports.add(slot::kOutput, 1, Role::AnyResult);
  ports.add(slot::kColumnScale, inputs, Role::Vector, true);
  ports.add(slot::kScale, 2, Role::Loose);
  ports.add(slot::kShift, 2, Role::Vector);
  ports.fit(piece, plan.pairing());
  return ports;
}

// `held` is the elements of a thread.
Grid grid_for_rows(QuantArguments& args, int held, int most_threads) {
  const int64_t rows = args.walk.map.indexer.count;
  const int64_t width = args.walk.width;
  // A long row leaves room for few blocks, which must then be larger.
  const int64_t usual =
      std::max<int64_t>(tuning::kQuantRowThreads, width / tuning::kQuantRowElementsPerThread);
  const int64_t most = rows <= tuning::kQuantFewRows
                           ? most_threads
                           : std::min<int64_t>(usual / kWarp * kWarp, most_threads);
  const int64_t passes = ceil_div(width, most * held);
  const int threads = int(ceil_div(width, passes * held * kWarp) * kWarp);
  const size_t bytes = ceil_div(width, threads * held) * threads * held * sizeof(float);
  args.keeps_row = bytes <= most_shared_bytes();
  return {rows, 1, threads, args.keeps_row ? bytes : 0};
}

Grid grid_for_groups(const QuantPlan& plan, QuantArguments& args, int held, int pack) {
  args.lanes = lanes_covering(plan.scaling == Scaling::ByGroup ? plan.group_size : args.walk.width);
  // Where chunks are no groups, short ones waste less at the end of a row.
  if (plan.scaling == Scaling::Given && pack >= 4) args.lanes = std::min(args.lanes, kWarp / 2);
  const int64_t spans = ceil_div(args.walk.width, args.lanes * held);
  args.spans = Divisor::of(uint32_t(spans));
  return {ceil_div(spans * args.walk.map.indexer.count * args.lanes, tuning::kQuantThreads), 1,
          tuning::kQuantThreads};
}

}  // namespace

void launch_quantise(const QuantPlan& plan, Stream stream) {
  const int inputs = plan.formula.family == Family::Gated ? 2 : 1;
  const bool whole_rows = plan.scaling == Scaling::ByRow && plan.dim[0].size > kWarp * kShare;
  const int held =
      kShare * (plan.precision == Precision::Double ? 1 : tuning::quant_shares(inputs));
  for_each_run_of_rows(plan, [&](const Plan& piece) {
    const Ports ports = ports_of(plan, piece, inputs);
    QuantArguments args{};
    ports.fill(piece, args.walk);
    args.act = first_act_like(plan.formula.row);
    args.dequantises = plan.operand[slot::kInput].dtype == DType::Int32;
    for (int n = 0; n < inputs && args.dequantises; ++n)
      args.walk.map.port[n].dtype = DType::Float32;
    args.finds_scales = plan.scaling != Scaling::Given;
    args.options = plan.quant_options;
    const Grid grid = whole_rows ? grid_for_rows(args, held, most_row_threads(ports.variant()))
                                 : grid_for_groups(plan, args, held, ports.width());
    args.walk.map.release_early = grid.releases_early();
    launch((inputs == 1 ? kernel_for<1> : kernel_for<2>)(whole_rows, ports.variant()), grid, &args,
           stream);
  });
}

}  // namespace fusewise::cuda
