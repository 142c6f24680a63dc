// scaled_act by stripes (span.cuh): of one row for a small tensor, and of several for a 32-bit one.
#pragma once

#include "cuda/quant_stages.cuh"

#include "cuda/ports.h"

namespace fusewise::cuda {

// With an int32 input, plain means evenly spaced rows, no limit or offset, and only dense 32-bit
// operands. Choosing among dtypes and forms would be most of what such a thread does.
template <int kInputs>
struct PlainInt32 {
  using Layout = QuantPorts<kInputs>;

  static constexpr bool is_required(int p) {
    return p < kInputs || (p >= Layout::kColumnScalePort && p < Layout::kScalePort);
  }
  static constexpr bool is_read_in_packs(int p) {
    return p != Layout::kOutputPort && p != Layout::kScalePort && p != Layout::kRowScalePort;
  }

  static bool holds_for(const QuantArguments& args) {
    const MapArguments& map = args.walk.map;
    for (int p = 0; p < Layout::kPorts; ++p) {
      const Port& port = map.port[p];
      if (!is_read_in_packs(p) || (port.form == Form::Absent && !is_required(p))) continue;
      if (port.form != Form::Dense || port.dtype != DType::Float32) return false;
    }
    return args.dequantises && map.indexer.inner_axes == 0 &&
           map.options32.limit_at == Limit::None && !map.options32.has_offset;
  }

  // The same arguments, with all that as constants which the compiler can see.
  static FUSEWISE_INLINE QuantArguments known(QuantArguments args) {
    MapArguments& map = args.walk.map;
    FUSEWISE_UNROLL(p, Layout::kPorts) {
      if (!is_read_in_packs(p)) continue;
      Port& port = map.port[p];
      port.form = is_required(p) || port.form != Form::Absent ? Form::Dense : Form::Absent;
      port.dtype = DType::Float32;
      args.walk.stride[p] = sizeof(float);
      if (p >= kInputs) map.indexer.outer_stride[p] = 0;
    }
    args.dequantises = true;
    args.finds_scales = false;
    map.indexer.inner_axes = 0;
    map.options32 = {.parameter = map.options32.parameter};
    return args;
  }
};

template <int kInputs, int kVariant, int kRows, bool kPlain>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    stripe_kernel(const __grid_constant__ QuantArguments given) {
  constexpr bool kFixed = is_fixed(kVariants[kVariant].storage);
  using Thread = QuantStages<kInputs, kVariant, kPlain && kFixed, kRows>;
  const auto run = [&](const QuantArguments& args) {
    const uint32_t index = blockIdx.x * tuning::kQuantThreads + threadIdx.x;
    const uint32_t band = divide(index, args.spans);
    if (band * kRows >= args.walk.map.indexer.count) return;
    const typename Thread::Part stripe(args.walk, band * kRows, index - band * args.spans.value);
    const Thread thread(args, band * kRows);

    wait_for_inputs<Thread::kPorts>(given);
    typename Thread::Epilogue epilogue;
    thread.request(stripe, epilogue);
    typename Thread::S z[1][Thread::kCount];
    thread.evaluate(stripe, z);
    thread.store_with_scale(stripe, epilogue, z[0]);
  };
  if constexpr (kPlain && !kFixed) {
    run(PlainInt32<kInputs>::known(given));
  } else {
    run(given);
  }
}

// Null where there is none.
template <int kInputs, int kRows, bool kPlain>
const void* stripe_kernel_for(int variant) {
  static const ByVariant kernels = by_variant<(kInputs > 1)>([]<class V>(V) {
    constexpr Variant kVariant = kVariants[V::value];
    constexpr bool kIsPlain = kPlain && !kVariant.paired;
    // A 32-bit input comes with up to four vectors as wide as itself, which rows had better share.
    if constexpr (has_small(kVariant) && (kRows == 1 || !is_fixed(kVariant.storage))) {
      return &stripe_kernel<kInputs, V::value, kRows, kIsPlain>;
    } else {
      return static_cast<const void*>(nullptr);
    }
  });
  return kernels[variant];
}

inline bool is_small(const QuantPlan& plan) {
  return plan.scaling == Scaling::Given && plan.elements() <= tuning::kSmallElements;
}

// False if no stripe kernel suits the plan.
template <int kInputs>
bool launch_stripes(const QuantPlan& plan, const Ports& ports, bool plain, QuantArguments& args,
                    Stream stream) {
  using tuning::kStripeRows;
  const Indexer& rows = args.walk.map.indexer;
  const bool small = is_small(plan);
  // With few rows, the last stripes would waste too much.
  const bool tall = !small && rows.inner_axes == 0 && rows.count >= 4 * kStripeRows;
  if (plan.scaling != Scaling::Given || !(small || tall)) return false;
  plain = plain || PlainInt32<kInputs>::holds_for(args);
  const auto find_tall = plain ? stripe_kernel_for<kInputs, kStripeRows, true>
                               : stripe_kernel_for<kInputs, kStripeRows, false>;
  const auto find_small =
      plain ? stripe_kernel_for<kInputs, 1, true> : stripe_kernel_for<kInputs, 1, false>;
  const void* const kernel = (tall ? find_tall : find_small)(ports.variant());
  if (!kernel) return false;
  args.spans = Divisor::of(uint32_t(args.walk.width / ports.width()));
  const int64_t stripes = ceil_div(rows.count, tall ? kStripeRows : 1) * args.spans.value;
  const Grid grid{ceil_div(stripes, tuning::kQuantThreads), 1, tuning::kQuantThreads};
  args.walk.map.release_early = grid.releases_early();
  launch(kernel, grid, &args, stream);
  return true;
}

}  // namespace fusewise::cuda
