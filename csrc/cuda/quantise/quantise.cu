// The host side of the quantising pipelines: picks a kernel and a grid for a plan.
#include "cuda/quantise/quant_kernels.cuh"

#include <algorithm>

#include "cuda/engine.h"
#include "cuda/quantise/multi_row.cuh"

namespace fusewise::cuda {
namespace {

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
    return &whole_row_kernel<kInputs, V::value, kIsFastPath>;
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
  binder.reads(slot::kInput, inputs, operands::kQuantInput, /*may_pair=*/true);
  binder.reads(slot::kBias, inputs, operands::kBias, /*may_pair=*/true);
  binder.writes(slot::kOutput, 1, operands::kQuantised);
  binder.reads(slot::kColumnScale, inputs, operands::kDequantScale, /*may_pair=*/true);
  if (plan.scaling == Scaling::Given) {
    binder.reads(slot::kScale, 1, operands::kGivenScale);
  } else {
    binder.writes(slot::kScale, 1, operands::kFoundScale);
  }
  binder.reads(slot::kRowScale, 1, operands::kRowScale);
  binder.reads(slot::kShift, 1, operands::kShift);
  binder.reads(slot::kSmooth, 1, operands::kSmooth);
  binder.fit(subplan, plan.pairing(),
             {.widest = is_small(plan) ? tuning::kSmallPack : kWidestPack});
  return binder;
}

// How many elements a thread holds.
int held_by(const Plan& plan, int inputs, bool fast_path) {
  if (plan.precision == Precision::Double) return kShare;
  return kShare * tuning::quant_shares(inputs, fast_path);
}

// Without shared memory where a row does not fit it.
template <int kInputs>
Grid grid_for_rows(const Plan& plan, const QuantArguments<kInputs>& args, int variant,
                   bool fast_path) {
  const int held = held_by(plan, kInputs, fast_path);
  const int most_threads = most_row_threads(kInputs, variant);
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

template <int kInputs>
Grid grid_for_groups(const QuantPlan& plan, QuantArguments<kInputs>& args, int held, int pack) {
  args.lanes = lanes_covering(plan.scaling == Scaling::ByGroup ? plan.group_size : args.walk.width);
  if (plan.scaling == Scaling::Given) {
    args.lanes = std::min(args.lanes, tuning::given_scale_lanes(pack));
  }
  const int64_t fragments = ceil_div(args.walk.width, args.lanes * held);
  const int64_t row_bytes = args.walk.width * size_of(plan.operand[slot::kInput].dtype) * kInputs;
  args.rows_ahead =
      args.walk.map.offset_calc.inner_axes == 0 ? tuning::rows_ahead(row_bytes) : UINT32_MAX;
  args.fragments = IntDivider::of(uint32_t(fragments));
  return {ceil_div(fragments * args.walk.map.offset_calc.count * args.lanes, tuning::kQuantThreads),
          1, tuning::kQuantThreads};
}

template <int kInputs>
bool prefers_fast_path(const Plan& plan, const QuantArguments<kInputs>& args, int variant,
                       bool whole_rows) {
  // The fast path cannot compute a row twice, so the row must fit shared memory.
  if (whole_rows) return grid_for_rows(plan, args, variant, true).shared_bytes > 0;
  // A gate's fast path gives a thread more elements, which slows a small call.
  return kInputs == 1 || plan.elements() > tuning::kSmallElements;
}

template <int kInputs>
void launch_subplan(const QuantPlan& plan, const Plan& subplan, Stream stream) {
  const OperandBinder binder = bind_operands(plan, subplan, kInputs);
  QuantArguments<kInputs> args{};
  binder.fill(subplan, args.walk);
  args.walk.map.activation = uint8_t(kFirstActLike[plan.formula.row]);
  args.dequantises = plan.operand[slot::kInput].dtype == DType::Int32;
  for (int n = 0; n < kInputs && args.dequantises; ++n) {
    args.walk.map.operand[n].dtype = DType::Float32;
  }
  args.finds_scales = plan.scaling != Scaling::Given;
  args.options = plan.quant_options;

  const int variant = binder.variant();
  const bool fits = fits_fast_path(subplan, args.walk.map.operand, kInputs, variant);
  if (launch_multi_row(plan, binder, fits, args, stream)) return;
  // A row that one team's chunk covers is a group like any other.
  const bool whole_rows = plan.scaling == Scaling::ByRow && plan.dim[0].size > kWarp * kShare;
  const bool fast_path = fits && prefers_fast_path(plan, args, variant, whole_rows);
  const Grid grid =
      whole_rows ? grid_for_rows(plan, args, variant, fast_path)
                 : grid_for_groups(plan, args, held_by(plan, kInputs, fast_path), binder.width());
  args.keeps_row = grid.shared_bytes > 0;
  args.walk.map.launch_dependents = grid.launches_dependents();
  const auto find = fast_path ? kernel_for<kInputs, true> : kernel_for<kInputs, false>;
  launch(find(whole_rows, variant), grid, &args, stream);
}

}  // namespace

void launch_quantise(const QuantPlan& plan, Stream stream) {
  const auto run = plan.formula.family == Family::Gated ? launch_subplan<2> : launch_subplan<1>;
  for_each_run_of_rows(plan, [&](const Plan& subplan) { run(plan, subplan, stream); });
}

}  // namespace fusewise::cuda
