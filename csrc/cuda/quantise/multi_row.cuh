// The scaled_act kernel whose threads each take one pack of columns (MultiRowFragment): from one
// row if the tensor is small, and from several if it is large and has 32-bit or mixed inputs.
#pragma once

#include "cuda/quantise/quant_stages.cuh"

#include "cuda/common/operand_binder.h"

namespace fusewise::cuda {

// The fast path for an int32 input: evenly spaced rows, no limit or offset, and only dense 32-bit
// operands. Choosing among dtypes and forms would be most of what such a thread does.
template <int kInputs>
struct Int32FastPath {
  using Layout = QuantOperands<kInputs>;
  using Arguments = QuantArguments<kInputs>;

  static constexpr bool is_required(int p) {
    return p < kInputs || (p >= Layout::kColumnScaleOperand && p < Layout::kScaleOperand);
  }
  static constexpr bool is_read_in_packs(int p) {
    return p != Layout::kOutputOperand && p != Layout::kScaleOperand &&
           p != Layout::kRowScaleOperand;
  }

  static bool holds_for(const Arguments& args) {
    const auto& map = args.walk.map;
    for (int p = 0; p < Layout::kOperands; ++p) {
      const KernelOperand& operand = map.operand[p];
      if (!is_read_in_packs(p) || (operand.form == Form::Absent && !is_required(p))) continue;
      if (operand.form != Form::Dense || operand.dtype != DType::Float32) return false;
    }
    return args.dequantises && map.offset_calc.inner_axes == 0 &&
           map.options32.limit_at == Limit::None && !map.options32.has_offset;
  }

  // A copy of the arguments in which all that holds_for() checked is a compile-time constant.
  static FUSEWISE_INLINE Arguments known(Arguments args) {
    auto& map = args.walk.map;
    FUSEWISE_UNROLL(p, Layout::kOperands) {
      if (!is_read_in_packs(p)) continue;
      KernelOperand& operand = map.operand[p];
      operand.form = is_required(p) || operand.form != Form::Absent ? Form::Dense : Form::Absent;
      operand.dtype = DType::Float32;
      args.walk.stride[p] = sizeof(float);
      if (p >= kInputs) map.offset_calc.outer_stride[p] = 0;
    }
    args.dequantises = true;
    args.finds_scales = false;
    map.offset_calc.inner_axes = 0;
    map.options32 = {.parameter = map.options32.parameter};
    return args;
  }
};

template <int kInputs, int kVariant, int kRows, bool kFastPath>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    multi_row_kernel(const __grid_constant__ QuantArguments<kInputs> given) {
  constexpr bool kFixed = is_fixed(kVariants[kVariant].storage);
  using Thread = QuantStages<kInputs, kVariant, kFastPath && kFixed, kRows>;
  const auto run = [&](const QuantArguments<kInputs>& args) {
    const uint32_t index = blockIdx.x * tuning::kQuantThreads + threadIdx.x;
    const uint32_t band = divide(index, args.fragments);
    if (band * kRows >= args.walk.map.offset_calc.count) return;
    const typename Thread::Fragment fragment(args.walk, band * kRows,
                                             index - band * args.fragments.value);
    const Thread thread(args, band * kRows);

    wait_for_inputs(given.walk.map, given);
    typename Thread::Epilogue epilogue;
    thread.request(fragment, epilogue);
    typename Thread::S z[1][Thread::kCount];
    thread.evaluate(fragment, z);
    thread.store_with_scale(fragment, epilogue, z[0]);
  };
  if constexpr (kFastPath && !kFixed) {
    run(Int32FastPath<kInputs>::known(given));
  } else {
    run(given);
  }
}

// Null where there is none.
template <int kInputs, int kRows, bool kFastPath>
const void* multi_row_kernel_for(int variant) {
  static const ByVariant kernels = by_variant<(kInputs > 1)>([]<class V>(V) {
    constexpr Variant kVariant = kVariants[V::value];
    constexpr bool kIsFastPath = kFastPath && !kVariant.paired;
    // A 32-bit input has up to four per-column operands, each as many bytes as a row. Several rows
    // to a thread load them less often.
    if constexpr (has_small(kVariant) && (kRows == 1 || !is_fixed(kVariant.storage))) {
      return &multi_row_kernel<kInputs, V::value, kRows, kIsFastPath>;
    } else {
      return static_cast<const void*>(nullptr);
    }
  });
  return kernels[variant];
}

inline bool is_small(const QuantPlan& plan) {
  return plan.scaling == Scaling::Given && plan.elements() <= tuning::kSmallElements;
}

// False if no multi-row kernel suits the plan.
template <int kInputs>
bool launch_multi_row(const QuantPlan& plan, const OperandBinder& binder, bool fast_path,
                      QuantArguments<kInputs>& args, Stream stream) {
  using tuning::kFragmentRows;
  const auto& rows = args.walk.map.offset_calc;
  const bool small = is_small(plan);
  // A thread reads one scale for all its rows.
  const bool one_scale = rows.outer_stride[QuantOperands<kInputs>::kScaleOperand] == 0;
  const bool tall =
      !small && one_scale && rows.inner_axes == 0 && rows.count >= tuning::kFewestFragmentedRows;
  if (plan.scaling != Scaling::Given || !(small || tall)) return false;
  fast_path = fast_path || Int32FastPath<kInputs>::holds_for(args);
  const auto find_tall = fast_path ? multi_row_kernel_for<kInputs, kFragmentRows, true>
                                   : multi_row_kernel_for<kInputs, kFragmentRows, false>;
  const auto find_small =
      fast_path ? multi_row_kernel_for<kInputs, 1, true> : multi_row_kernel_for<kInputs, 1, false>;
  const void* const kernel = (tall ? find_tall : find_small)(binder.variant());
  if (!kernel) return false;
  args.fragments = IntDivider::of(uint32_t(args.walk.width / binder.width()));
  const int64_t fragments = ceil_div(rows.count, tall ? kFragmentRows : 1) * args.fragments.value;
  const Grid grid{ceil_div(fragments, tuning::kQuantThreads), 1, tuning::kQuantThreads};
  args.walk.map.launch_dependents = grid.launches_dependents();
  launch(kernel, grid, &args, stream);
  return true;
}

}  // namespace fusewise::cuda
