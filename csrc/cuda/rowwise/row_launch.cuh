// Picks a kernel and a grid for one formula.
#pragma once

#include "cuda/rowwise/dense_rows.cuh"

#include "cuda/common/operand_binder.h"
#include "math/rowwise/row_table.h"

namespace fusewise::cuda {

template <class F>
constexpr bool kIsRotary = math::RowTraits<F>::kPartnerInputs != 0;

template <class F>
constexpr int kNarrowestPack =
    tuning::narrowest_row_pack(math::RowTraits<F>::kOperands, kIsRotary<F>);

template <class F, Length kLength, Partners kPartners = Partners::Loaded>
const void* row_kernel_of(int variant) {
  static const ByVariant kernels = by_variant([]<class V>(V) {
    using Traits = math::RowTraits<F>;
    constexpr Variant kVariant = kVariants[V::value];
    // Tiny rows are a router's weights, which have only data for inputs. In float32 they gain
    // nothing from a kernel of their own.
    constexpr bool kMayBeTiny =
        Traits::kOwnData == (1U << Traits::kInputs) - 1 && is_fixed(kVariant.storage);
    constexpr Length kChosen = kLength == Length::Tiny && !kMayBeTiny ? Length::Held : kLength;
    if constexpr (kVariant.width == 1) {
      return &row_kernel<F, V::value, kChosen, Partners::Loaded>;
    } else if constexpr (kVariant.width >= kNarrowestPack<F>) {
      return &row_kernel<F, V::value, kChosen, kPartners>;
    } else {
      return static_cast<const void*>(nullptr);
    }
  });
  return kernels[variant];
}

template <class F>
const void* row_kernel_for(const RowArguments<F>& args, int variant) {
  const int64_t width = args.walk.width;
  if (length_of(width) == Length::Long) {
    if constexpr (math::RowTraits<F>::kDrawnInputs == 0)
      return row_kernel_of<F, Length::Long>(variant);
    throw std::length_error("fusewise: the rows are too long for a dropout inside a norm");
  }
  if constexpr (kIsRotary<F>) {
    if (args.pairs.interleaved)
      return row_kernel_of<F, Length::Held, Partners::Neighbours>(variant);
    if (args.pairs.columns == args.config.threads * kMostHeld) {
      return row_kernel_of<F, Length::Held, Partners::OtherShare>(variant);
    }
  }
  return length_of(width) == Length::Tiny ? row_kernel_of<F, Length::Tiny>(variant)
                                          : row_kernel_of<F, Length::Held>(variant);
}

template <class F>
constexpr bool kHasFp8Copy =
    std::is_same_v<F, math::RmsNorm> || std::is_same_v<F, math::AddRmsNorm<1>> ||
    std::is_same_v<F, math::LayerNorm<false>> || std::is_same_v<F, math::AddLayerNorm<false>>;

// Null if there is none for this call.
template <class F>
const void* copying_kernel_for(const RowArguments<F>& args, int variant) {
  static const ByVariant kernels = by_variant([]<class V>(V) {
    if constexpr (kHasFp8Copy<F> && kVariants[V::value].width >= 4) {
      return &row_kernel<F, V::value, Length::Held, Partners::Loaded, true>;
    } else {
      return static_cast<const void*>(nullptr);
    }
  });
  const bool holds_one_row = args.config.rows == 1 && length_of(args.walk.width) == Length::Held;
  return holds_one_row ? kernels[variant] : nullptr;
}

// The widest pack whose columns are all paired alike.
inline int widest_paired_pack(const RowPlan& plan) {
  const auto [columns, interleaved] = plan.pairs;
  if (interleaved && length_of(plan.dim[0].size) == Length::Long) return 1;
  return 1 << std::countr_zero(uint64_t(interleaved ? columns : columns / 2) | kWidestPack);
}

template <class F>
uint32_t rows_ahead(const RowPlan& plan, const RowArguments<F>& args) {
  for (int n = 0; n < kPrefetchedInputs<F>; ++n) {
    if (!plan.has(n)) return UINT32_MAX;
  }
  if (kPrefetchedInputs<F> == 0) return UINT32_MAX;
  // A block that takes many rows in turn prefetches its own next ones.
  if (plan.sum_slots != 0) {
    return tuning::prefetches_turns(args.config.rows, math::RowTraits<F>::kOperands)
               ? uint32_t(plan.slices * args.config.rows)
               : UINT32_MAX;
  }
  return tuning::rows_ahead(kPrefetchedInputs<F> * args.walk.width *
                            size_of(plan.operand[0].dtype));
}

template <class F>
void launch_row_formula(const RowPlan& plan, const Plan& subplan, Stream stream) {
  using Traits = math::RowTraits<F>;
  OperandBinder binder;
  for (int n = 0; n < Traits::kInputs; ++n) binder.reads(n, 1, F::kInputs[n]);
  for (int m = 0; m < Traits::kOutputs; ++m) binder.writes(Traits::kInputs + m, 1, F::kOutputs[m]);
  binder.fit(subplan, Pairing::None,
             {.widest = widest_paired_pack(plan), .narrowest = kNarrowestPack<F>});

  RowArguments<F> args{};
  binder.fill(subplan, args.walk);
  const int64_t width = args.walk.width;
  const int64_t groups = plan.groups_of(subplan);
  args.config = RowLaunchConfig::of(width);
  args.accumulates = accumulates(plan, subplan);
  args.row64 = {0, double(width), 1 / double(width)};
  args.row32 = {0, float(width), float(args.row64.per_column)};
  args.options32 = plan.row_options.as<float>();
  args.options64 = plan.row_options;
  args.rows_ahead = rows_ahead(plan, args);
  args.segment = segment_of<F>(width);
  args.segment_sums = plan.scratch;
  args.pairs = plan.pairs;
  args.sum_slots = plan.sum_slots;
  args.group_rows = uint32_t(args.walk.map.offset_calc.count / groups);
  args.slice_elements = plan.slice_elements();

  const int64_t all_blocks = ceil_div(args.group_rows, args.config.rows);
  const int64_t blocks = plan.sum_slots != 0 ? plan.slices : all_blocks;
  const Grid grid{blocks, ceil_div(width, args.segment), args.config.threads * args.config.rows, 0,
                  groups};
  // Blocks that take many rows in turn run too long to share their SMs with the next kernel.
  args.walk.map.launch_dependents = grid.launches_dependents() && blocks == all_blocks;
  if (const void* copying = plan.fp8 ? copying_kernel_for(args, binder.variant()) : nullptr) {
    const int64_t skipped =
        (subplan.operand[Traits::kInputs].data - plan.operand[Traits::kInputs].data) / 2;
    args.fp8 = {plan.fp8->values + skipped, plan.fp8->scales + skipped / width};
    plan.fp8->rows_written += args.group_rows;
    return launch(copying, grid, &args, stream);
  }
  if constexpr (kHasDenseKernel<F>) {
    if (launch_if_dense_rows(args, kVariants[binder.variant()], grid, stream)) return;
  }
  const void* const kernel = row_kernel_for(args, binder.variant());
  if (grid.blocks_y > 1 && F::kSums > 0) {
    args.phase = Phase::SegmentSums;
    launch(kernel, grid, &args, stream);
    args.phase = Phase::SegmentOutputs;
  }
  launch(kernel, grid, &args, stream);
}

#define FUSEWISE_INSTANTIATE_ROW(name, Formula) \
  template void launch_row_formula<math::Formula>(const RowPlan&, const Plan&, Stream);

}  // namespace fusewise::cuda
