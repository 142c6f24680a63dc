// multi_add: a thread adds up every term of one pack, in an order that depends on their number
// alone.
#include "cuda/common/launch.h"
#include "cuda/common/operand_binder.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/split.h"
#include "cuda/common/tile.cuh"
#include "cuda/engine.h"

namespace fusewise::cuda {
namespace {

// Operands: the terms, their weights, the output, the terms' indices.
struct WeightedSumArguments {
  KernelArguments<4> map;
  int64_t terms;
  int64_t term_stride[4];
  int64_t indexed_rows;
};

template <int kVariant, bool kIndexed>
__global__ void __launch_bounds__(tuning::kWeightedSumThreads)
    weighted_sum_kernel(const __grid_constant__ WeightedSumArguments args) {
  constexpr Storage kStorage = kVariants[kVariant].storage;
  constexpr int kWidth = kVariants[kVariant].width;
  constexpr int kTerms = tuning::kWeightedSumTerms;
  using S = Scalar<kStorage>;
  const KernelOperand* const operand = args.map.operand;
  uint32_t index[1] = {blockIdx.x * tuning::kWeightedSumThreads + threadIdx.x};
  if (index[0] >= args.map.offset_calc.count) return;
  uint32_t offset[1][4];
  locate(args.map.offset_calc, index, offset);

  wait_for_inputs(args.map, args);
  S sum[kWidth] = {};
#pragma unroll 1
  for (int64_t first = 0; first < args.terms; first += kTerms) {
    const auto count = uint32_t(min(args.terms - first, int64_t{kTerms}));
    const auto address = [&](int p, uint32_t u) {
      return operand[p].data + offset[0][p] + first * args.term_stride[p] +
             min(u, count - 1) * args.term_stride[p];
    };
    int64_t rows[kTerms];
    FUSEWISE_UNROLL(u, kTerms)
      rows[u] = kIndexed ? *reinterpret_cast<const int64_t*>(address(3, u)) : 0;
    const auto adds = [&](int u) {
      return !kIndexed || uint64_t(rows[u]) < uint64_t(args.indexed_rows);
    };
    const auto term = [&](int u) {
      if (!kIndexed) return address(0, u);
      return operand[0].data + offset[0][0] + (adds(u) ? rows[u] : 0) * args.term_stride[0];
    };
    Tile<kStorage, kWidth, 1> tiles[kTerms];
    FUSEWISE_UNROLL(u, kTerms)
      tiles[u].prefetch_if_unaligned(operand[0], [&](int) { return term(u); });
    FUSEWISE_UNROLL(u, kTerms) tiles[u].fetch_or_zero(operand[0], [&](int) { return term(u); });
    S weights[kTerms];
    Tile<any_dtype(kStorage), 1, kTerms>::load(
        operand[1], [&](int u) { return address(1, u); }, weights);
    S part[kWidth] = {};
    FUSEWISE_UNROLL(u, kTerms) {
      if (u >= count) break;
      if (!adds(u)) continue;
      S terms[kWidth];
      tiles[u].decode_or_zero(operand[0], terms);
      FUSEWISE_UNROLL(i, kWidth) part[i] = fma(terms[i], weights[u], part[i]);
    }
    FUSEWISE_UNROLL(i, kWidth) sum[i] += part[i];
  }
  Tile<kStorage, kWidth, 1>::store(
      operand[2].dtype, [&](int) { return operand[2].data + offset[0][2]; },
      [](int) { return true; }, sum);
}

}  // namespace

void launch_weighted_sum(const WeightedSumPlan& plan, Stream stream) {
  static const ByVariant kernels[] = {
      by_variant([]<class V>(V) { return &weighted_sum_kernel<V::value, false>; }),
      by_variant([]<class V>(V) { return &weighted_sum_kernel<V::value, true>; })};
  for_each_32bit_split(plan, needed_split(plan), [&](const Plan& subplan) {
    OperandBinder binder;
    binder.reads(slot::kInput, 1, operands::kX);
    binder.reads(slot::kInput + 1, 1, operands::kTermWeights);
    binder.writes(slot::kOutput, 1, kOut);
    binder.reads(slot::kInput + 2, 1, operands::kExpertIndices);
    // The step between terms must keep packs aligned too.
    Plan with_terms = subplan;
    with_terms.dim[with_terms.rank++] = {plan.terms, {plan.term_stride[0]}};
    binder.fit(with_terms);

    WeightedSumArguments args{{},
                              plan.terms,
                              {plan.term_stride[0], plan.term_stride[1], 0, plan.term_stride[2]},
                              plan.indexed_rows};
    binder.fill(subplan, args.map);
    if (subplan.has(slot::kInput + 1)) args.map.operand[1].form = Form::Dense;
    const Grid grid{ceil_div(args.map.offset_calc.count, tuning::kWeightedSumThreads), 1,
                    tuning::kWeightedSumThreads};
    args.map.launch_dependents = grid.launches_dependents();
    launch(kernels[plan.indexed_rows > 0][binder.variant()], grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
