// The host side of the row engine: picks a kernel and a grid for a plan.
#include "cuda/rowwise/row_kernel.cuh"

#include "cuda/common/operand_binder.h"
#include "cuda/engine.h"
#include "math/row_table.h"

namespace fusewise::cuda {
namespace {

template <class F, Length kLength>
const void* kernel_for(int variant) {
  static const ByVariant kernels = by_variant([]<class V>(V) {
    // Tiny rows are a router's weights, which have no per-column inputs. In float32 they gain
    // nothing from a kernel of their own.
    constexpr bool kMayBeTiny =
        math::RowTraits<F>::kPerColumnInputs == 0 && is_fixed(kVariants[V::value].storage);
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

// The columns that one block takes of a row. It depends on the width alone.
int64_t segment_of(int64_t width) {
  if (width <= tuning::kLongestWholeRow) return width;
  return ceil_div(width, tuning::kRowSegment * tuning::kMostRowSegments) * tuning::kRowSegment;
}

struct SumsOfRow {
  template <class F>
  static int visit() {
    return F::kSums;
  }
};

// Whether a block visits its slice of the column sums more than once, and so must add to it.
bool accumulates(const RowPlan& plan, const Plan& subplan) {
  return plan.sum_slots != 0 &&
         (subplan.elements() < plan.elements() || length_of(plan.dim[0].size) == Length::Long);
}

template <class F>
uint32_t rows_ahead(const RowPlan& plan, const RowArguments<F>& args) {
  for (int n = 0; n < kPrefetchedInputs<F>; ++n) {
    if (!plan.has(n)) return UINT32_MAX;
  }
  if (kPrefetchedInputs<F> == 0 || args.walk.map.offset_calc.inner_axes > 0) return UINT32_MAX;
  // A block that takes many rows in turn prefetches its own next one.
  if (plan.sum_slots != 0) return args.config.rows == 1 ? uint32_t(plan.slices) : UINT32_MAX;
  return tuning::rows_ahead(kPrefetchedInputs<F> * args.walk.width *
                            size_of(plan.operand[0].dtype));
}

struct RowLaunch {
  template <class F>
  static void visit(const RowPlan& plan, const Plan& subplan, Stream stream) {
    OperandBinder binder;
    using Traits = math::RowTraits<F>;
    for (int n = 0; n < Traits::kInputs; ++n) binder.reads(n, 1, F::kInputs[n]);
    for (int m = 0; m < Traits::kOutputs; ++m)
      binder.writes(Traits::kInputs + m, 1, F::kOutputs[m]);
    binder.fit(subplan);

    RowArguments<F> args{};
    binder.fill(subplan, args.walk);
    args.config = RowLaunchConfig::of(args.walk.width);
    args.accumulates = accumulates(plan, subplan);
    args.per_column64 = 1 / double(args.walk.width);
    args.per_column32 = float(args.per_column64);
    args.options32 = plan.row_options.as<float>();
    args.options64 = plan.row_options;
    args.rows_ahead = rows_ahead(plan, args);
    const int64_t all_blocks = ceil_div(args.walk.map.offset_calc.count, args.config.rows);
    const int64_t blocks = plan.sum_slots != 0 ? plan.slices : all_blocks;
    args.segment = segment_of(args.walk.width);
    args.segment_sums = plan.scratch;
    const Grid grid{blocks, ceil_div(args.walk.width, args.segment),
                    args.config.threads * args.config.rows};
    // Blocks that take many rows in turn run too long to share their SMs with the next kernel.
    args.walk.map.launch_dependents = grid.launches_dependents() && blocks == all_blocks;
    const void* const kernel = kernel_for<F>(length_of(args.walk.width), binder.variant());
    if (grid.blocks_y > 1) {
      args.phase = Phase::SegmentSums;
      launch(kernel, grid, &args, stream);
      args.phase = Phase::SegmentOutputs;
    }
    launch(kernel, grid, &args, stream);
  }
};

void clear_column_sums(const RowPlan& plan, Stream stream) {
  for (unsigned left = plan.sum_slots; left != 0; left &= left - 1) {
    const Operand& partials = plan.operand[std::countr_zero(left)];
    fill_with_zeros(partials.data, plan.slices * plan.dim[0].size * size_of(partials.dtype),
                    stream);
  }
}

}  // namespace

int64_t count_row_slices(const RowPlan& plan) {
  const RowLaunchConfig config = RowLaunchConfig::of(plan.dim[0].size);
  const int64_t blocks = ceil_div(plan.elements() / plan.dim[0].size, config.rows);
  const int threads = tuning::column_sum_threads(size_of(plan.operand[0].dtype) == 2);
  const int64_t resident =
      int64_t{multiprocessors()} * std::max(1, threads / (config.threads * config.rows));
  // Each takes as many rows as the next, or nearly.
  return ceil_div(blocks, ceil_div(blocks, resident));
}

int64_t count_row_scratch_bytes(const RowPlan& plan) {
  const int64_t width = plan.dim[0].size;
  if (segment_of(width) == width) return 0;
  const int64_t segments = plan.elements() / width * ceil_div(width, segment_of(width));
  return segments * visit_row_formula<SumsOfRow>(plan.row_formula) * int64_t{sizeof(double)};
}

void launch_rows(const RowPlan& plan, Stream stream) {
  bool first = true;
  for_each_run_of_rows(plan, [&](const Plan& subplan) {
    if (std::exchange(first, false) && accumulates(plan, subplan)) clear_column_sums(plan, stream);
    visit_row_formula<RowLaunch>(plan.row_formula, plan, subplan, stream);
  });
}

}  // namespace fusewise::cuda
