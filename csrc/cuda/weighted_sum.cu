// multi_add: a thread adds up every term of one pack, in an order that depends on their number
// alone.
#include "cuda/engine.h"
#include "cuda/launch.h"
#include "cuda/pieces.h"
#include "cuda/ports.h"
#include "cuda/tile.cuh"
#include "cuda/wait.cuh"

namespace fusewise::cuda {
namespace {

// Ports: the terms, their weights, the output.
struct WeightedSumArguments {
  MapArguments map;
  int64_t terms;
  int64_t term_stride[2];
};

template <int kVariant>
__global__ void __launch_bounds__(tuning::kWeightedSumThreads)
    weighted_sum_kernel(const __grid_constant__ WeightedSumArguments args) {
  constexpr Storage kStorage = kVariants[kVariant].storage;
  constexpr int kWidth = kVariants[kVariant].width;
  constexpr int kTerms = tuning::kWeightedSumTerms;
  using S = Scalar<kStorage>;
  const Port* const port = args.map.port;
  uint32_t index[1] = {blockIdx.x * tuning::kWeightedSumThreads + threadIdx.x};
  if (index[0] >= args.map.indexer.count) return;
  uint32_t offset[1][3];
  locate(args.map.indexer, index, offset);

  wait_for_inputs<3>(args);
  S sum[kWidth] = {};
#pragma unroll 1
  for (int64_t first = 0; first < args.terms; first += kTerms) {
    const auto count = uint32_t(min(args.terms - first, int64_t{kTerms}));
    const auto address = [&](int p, uint32_t u) {
      return port[p].data + offset[0][p] + first * args.term_stride[p] +
             min(u, count - 1) * args.term_stride[p];
    };
    Tile<kStorage, kWidth, 1> tiles[kTerms];
    FUSEWISE_UNROLL(u, kTerms) tiles[u].announce(port[0], [&](int) { return address(0, u); });
    FUSEWISE_UNROLL(u, kTerms) tiles[u].fetch_or_zero(port[0], [&](int) { return address(0, u); });
    S weights[kTerms];
    Tile<any_dtype(kStorage), 1, kTerms>::load(
        port[1], [&](int u) { return address(1, u); }, weights);
    S part[kWidth] = {};
    FUSEWISE_UNROLL(u, kTerms) {
      if (u >= count) break;
      S terms[kWidth];
      tiles[u].decode_or_zero(port[0], terms);
      FUSEWISE_UNROLL(i, kWidth) part[i] = fma(terms[i], weights[u], part[i]);
    }
    FUSEWISE_UNROLL(i, kWidth) sum[i] += part[i];
  }
  Tile<kStorage, kWidth, 1>::store(
      port[2].dtype, [&](int) { return port[2].data + offset[0][2]; }, [](int) { return true; },
      sum);
}

}  // namespace

void launch_weighted_sum(const WeightedSumPlan& plan, Stream stream) {
  static const ByVariant kernels =
      by_variant([](auto v) { return &weighted_sum_kernel<decltype(v)::value>; });
  for_each_piece(plan, needed_cut(plan), [&](const Plan& piece) {
    Ports ports;
    ports.add(slot::kInput, 1, Role::Data);
    ports.add(slot::kInput + 1, 1, Role::Loose);
    ports.add(slot::kOutput, 1, Role::Result);
    // The step between terms must keep packs aligned too.
    Plan with_terms = piece;
    with_terms.dim[with_terms.rank++] = {plan.terms, {plan.term_stride[0]}};
    ports.fit(with_terms);

    WeightedSumArguments args{{}, plan.terms, {plan.term_stride[0], plan.term_stride[1]}};
    ports.fill(piece, args.map);
    if (piece.has(slot::kInput + 1)) args.map.port[1].form = Form::Dense;
    const Grid grid{ceil_div(args.map.indexer.count, tuning::kWeightedSumThreads), 1,
                    tuning::kWeightedSumThreads};
    args.map.release_early = grid.releases_early();
    launch(kernels[ports.variant()], grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
