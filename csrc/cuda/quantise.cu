// The quantising pipelines: one kernel for given scales and for groups, and one for whole rows.
#include "cuda/quant_stages.cuh"

#include <algorithm>

#include "cuda/engine.h"
#include "cuda/pieces.h"
#include "cuda/ports.h"
#include "cuda/stripes.cuh"

namespace fusewise::cuda {
namespace {

// Only wide packs get by with the registers of a full block. They must be of one dtype, or belong
// to a gate, whose threads hold one share.
constexpr int most_row_threads(int inputs, int variant) {
  const auto [storage, width, paired] = kVariants[variant];
  return width > 2 && (is_fixed(storage) || inputs == 2) ? 1024 : 512;
}

struct Larger {
  FUSEWISE_INLINE float operator()(float a, float b) const { return math::larger(a, b); }
};

// A flat grid of teams, each with a few chunks of one row. A chunk is a group.
template <int kInputs, int kVariant, bool kPlain>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    group_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant, kPlain>;
  const int lane = threadIdx.x & (args.lanes - 1);
  const int lane_bits = __ffs(args.lanes) - 1;
  const uint32_t team =
      blockIdx.x * (tuning::kQuantThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const uint32_t row = divide(team, args.spans);
  const bool live = row < args.walk.map.indexer.count;
  const auto first_group =
      typename Thread::Part::Column(team - row * args.spans.value) * Thread::kShares;
  const typename Thread::Part span(args.walk, first_group * kShare << lane_bits, lane, args.lanes,
                                   args.lanes);
  const Thread thread(args, row);
  const DType dtype = thread.port(Thread::kOutputPort).dtype;

  wait_for_inputs<Thread::kPorts>(args);
  if (!kPlain && live && args.rows_ahead < args.walk.map.indexer.count - row) {
    thread.prefetch_inputs(span, args.rows_ahead);
  }
  typename Thread::Epilogue epilogue;
  thread.request(span, epilogue);
  typename Thread::S z[1][Thread::kCount];
  thread.evaluate(span, z);
  if (!args.finds_scales) {
    if (live) thread.store_with_scale(span, epilogue, z[0]);
    return;
  }
  float q[Thread::kCount];
  FUSEWISE_UNROLL(s, Thread::kShares) {
    const float amax = across_lanes(Thread::largest_magnitude(span, z[0], s), args.lanes, Larger{});
    const math::DynamicScale<float> found(amax, dtype, args.options);
    if (live && lane == 0 && span.inside(s * Thread::Part::kPacksInShare)) {
      thread.scale(first_group + s) = found.scale;
    }
    FUSEWISE_UNROLL(i, kShare) q[s * kShare + i] = float(z[0][s * kShare + i]) * found.inverse;
  }
  if (live) thread.store_bytes(span, q);
}

// A block for each row, which waits in shared memory for its scale. One too long for that is
// computed twice.
template <int kInputs, int kVariant, bool kPlain>
__global__ void __launch_bounds__(most_row_threads(kInputs, kVariant))
    row_kernel(const __grid_constant__ QuantArguments args) {
  using Thread = QuantStages<kInputs, kVariant, kPlain>;
  using Column = typename Thread::Part::Column;
  constexpr int kQuads = Thread::kCount / 4;
  extern __shared__ float4 kept[];
  __shared__ float handed[kWarp];
  const Thread thread(args, blockIdx.x);
  const auto width = Column(args.walk.width);
  const int step = blockDim.x * Thread::kCount;
  const bool keeps_row = kPlain || args.keeps_row;
  const auto part = [&](Column first) {
    return typename Thread::Part(args.walk, first, threadIdx.x, blockDim.x, kWarp);
  };

  wait_for_inputs<Thread::kPorts>(args);
  float amax = 0;
  float inverse = 0;
  // One loop for both passes, so that the formulas are compiled once.
#pragma unroll(kPlain ? 2 : 1)
  for (int pass = 0; pass < 2; ++pass) {
    float4* place = kept + threadIdx.x;
#pragma unroll 1
    for (Column first = 0; first < width; first += step, place += step / 4) {
      const auto span = part(first);
      typename Thread::S z[1][Thread::kCount];
      float q[Thread::kCount];
      if (pass == 0 || !keeps_row) {
        if (!kPlain && first + step < width) thread.prefetch_inputs(part(first + step));
        thread.evaluate(span, z);
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] = float(z[0][i]);
      } else {
        FUSEWISE_UNROLL(j, kQuads) {
          const float4 four = place[j * blockDim.x];
          memcpy(q + 4 * j, &four, sizeof(four));
        }
      }
      if (pass == 1) {
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] *= inverse;
        thread.store_bytes(span, q);
        continue;
      }
      FUSEWISE_UNROLL(s, Thread::kShares) {
        amax = math::larger(amax, Thread::largest_magnitude(span, z[0], s));
      }
      if (!keeps_row) continue;
      FUSEWISE_UNROLL(j, kQuads) {
        place[j * blockDim.x] = {q[4 * j], q[4 * j + 1], q[4 * j + 2], q[4 * j + 3]};
      }
    }
    if (pass == 1) break;
    amax = across_warps(across_lanes(amax, kWarp, Larger{}), handed, Larger{});
    const math::DynamicScale<float> found(amax, thread.port(Thread::kOutputPort).dtype,
                                          args.options);
    if (threadIdx.x == 0) thread.scale(0) = found.scale;
    inverse = found.inverse;
  }
}

constexpr bool may_be_plain(int variant) {
  return is_fixed(kVariants[variant].storage) && !kVariants[variant].paired;
}

template <int kInputs, bool kPlain>
const void* kernel_for(bool whole_rows, int variant) {
  constexpr bool kPairs = kInputs == 2;
  static const ByVariant groups = by_variant<kPairs>([]<class V>(V) {
    constexpr bool kIsPlain = kPlain && may_be_plain(V::value);
    return &group_kernel<kInputs, V::value, kIsPlain>;
  });
  static const ByVariant rows = by_variant<kPairs>([]<class V>(V) {
    constexpr bool kIsPlain = kPlain && may_be_plain(V::value);
    return &row_kernel<kInputs, V::value, kIsPlain>;
  });
  return (whole_rows ? rows : groups)[variant];
}

bool is_plain(const Plan& plan, const Port* input, int inputs, int variant) {
  for (int n = 0; n < inputs; ++n) {
    if (input[n].form != Form::Dense) return false;
  }
  return may_be_plain(variant) && !plan.has(slot::kBias) && !plan.has(slot::kShift) &&
         !plan.has(slot::kSmooth) && plan.options.limit_at == Limit::None &&
         !plan.options.has_offset;
}

Ports ports_of(const QuantPlan& plan, const Plan& piece, int inputs) {
  Ports ports;
  ports.add(slot::kInput, inputs, Role::Data, true);
  ports.add(slot::kBias, inputs, Role::Vector, true);
  ports.add(slot::kOutput, 1, Role::AnyResult);
  ports.add(slot::kColumnScale, inputs, Role::Vector, true);
  ports.add(slot::kScale, 2, Role::Loose);
  ports.add(slot::kShift, 2, Role::Vector);
  ports.fit(piece, plan.pairing(), {.widest = is_small(plan) ? kWidestPack / 2 : kWidestPack});
  return ports;
}

int inputs_of(const Plan& plan) { return plan.formula.family == Family::Gated ? 2 : 1; }

// The elements of a thread.
int held_by(const Plan& plan, bool plain) {
  if (plan.precision == Precision::Double) return kShare;
  return kShare * tuning::quant_shares(inputs_of(plan), plain);
}

// Without shared memory where a row does not fit it.
Grid grid_for_rows(const Plan& plan, const QuantArguments& args, int variant, bool plain) {
  const int held = held_by(plan, plain);
  const int most_threads = most_row_threads(inputs_of(plan), variant);
  const int64_t rows = args.walk.map.indexer.count;
  const int64_t width = args.walk.width;
  // A long row leaves room for few blocks, which must then be larger. So must one with an SM to
  // itself.
  const int64_t usual =
      std::max<int64_t>(tuning::kQuantRowThreads, width / tuning::quant_row_elements(plain));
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
  const int64_t spans = ceil_div(args.walk.width, args.lanes * held);
  const int64_t row_bytes =
      args.walk.width * size_of(plan.operand[slot::kInput].dtype) * inputs_of(plan);
  args.rows_ahead =
      args.walk.map.indexer.inner_axes == 0 ? tuning::rows_ahead(row_bytes) : UINT32_MAX;
  args.spans = Divisor::of(uint32_t(spans));
  return {ceil_div(spans * args.walk.map.indexer.count * args.lanes, tuning::kQuantThreads), 1,
          tuning::kQuantThreads};
}

bool suits_plain_kernel(const Plan& plan, const QuantArguments& args, int variant,
                        bool whole_rows) {
  // It cannot compute a row twice, so it must keep it.
  if (whole_rows) return grid_for_rows(plan, args, variant, true).shared_bytes > 0;
  // Its threads hold more elements, and their number sets the time of a small call.
  return inputs_of(plan) == 1 || plan.elements() > tuning::kSmallElements;
}

}  // namespace

void launch_quantise(const QuantPlan& plan, Stream stream) {
  const int inputs = inputs_of(plan);
  const bool whole_rows = plan.scaling == Scaling::ByRow && plan.dim[0].size > kWarp * kShare;

  for_each_run_of_rows(plan, [&](const Plan& piece) {
    const Ports ports = ports_of(plan, piece, inputs);
    QuantArguments args{};
    ports.fill(piece, args.walk);
    args.act = first_act_like(plan.formula.row);
    args.dequantises = plan.operand[slot::kInput].dtype == DType::Int32;
    for (int n = 0; n < inputs && args.dequantises; ++n) {
      args.walk.map.port[n].dtype = DType::Float32;
    }
    args.finds_scales = plan.scaling != Scaling::Given;
    args.options = plan.quant_options;

    const bool plain_call = is_plain(piece, args.walk.map.port, inputs, ports.variant());
    const auto try_stripes = inputs == 1 ? launch_stripes<1> : launch_stripes<2>;
    if (try_stripes(plan, ports, plain_call, args, stream)) return;
    const bool plain = plain_call && suits_plain_kernel(plan, args, ports.variant(), whole_rows);
    const Grid grid = whole_rows ? grid_for_rows(plan, args, ports.variant(), plain)
                                 : grid_for_groups(plan, args, held_by(plan, plain), ports.width());
    args.keeps_row = grid.shared_bytes > 0;
    args.walk.map.release_early = grid.releases_early();
    const auto find = inputs == 1 ? (plain ? kernel_for<1, true> : kernel_for<1, false>)
                                  : (plain ? kernel_for<2, true> : kernel_for<2, false>);
    launch(find(whole_rows, ports.variant()), grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
