// sigmoid_topk and its backward. A warp takes one token.
#include "cuda/primitives.cuh"

#include "cuda/engine.h"
#include "cuda/pieces.h"
#include "cuda/ports.h"
#include "cuda/span.cuh"
#include "math/approximate.h"
#include "math/exact.h"
#include "math/formulas.h"
#include "math/ranking.h"
#include "math/rows.h"

namespace fusewise::cuda {
namespace {

enum RouterPort : int { kLogits, kBias, kLogitsGradient, kWeights, kIndices, kRouterPorts };

struct RouterArguments {
  RowWalk walk;
  RouterSizes sizes;
  RowOptions<float> options32;
  RowOptions<double> options64;
};

template <class Key>
FUSEWISE_INLINE Key warp_max(Key key) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Key) == 4) {
    return __reduce_max_sync(kWholeWarp, key);
  } else
#endif
  {
    return across_lanes(key, kWarp, [](Key a, Key b) { return max(a, b); });
  }
}

template <Storage kStorage>
class Token {
 public:
  using S = Scalar<kStorage>;
  using Ranking = math::Ranking<S>;
  using Key = typename Ranking::Key;

  FUSEWISE_INLINE Token(const RouterArguments& args, uint32_t row)
      : args_(args),
        start_(args.walk, row),
        experts_(int(args.walk.width)),
        lane_(threadIdx.x % kWarp) {
    if constexpr (kStorage == Storage::Any64) {
      options_ = args.options64;
    } else {
      options_ = args.options32;
    }
  }

  static constexpr size_t shared_bytes(int64_t experts, const RouterSizes& sizes) {
    return (2 * experts + sizes.groups + sizes.k) * sizeof(S);
  }

  FUSEWISE_INLINE void forward(Key* shared) const {
    Key* const keys = shared;
    S* const p = reinterpret_cast<S*>(keys + experts_);
    Key* const chosen = keys + 2 * experts_;
    score(keys, p);
    if (args_.sizes.top_groups < args_.sizes.groups) drop_groups(keys, chosen + args_.sizes.k);
    choose(keys, chosen);

    S sum = 0;
    for (int j = lane_; j < args_.sizes.k; j += kWarp) sum += p[chosen[j]];
    sum = across_lanes(sum, kWarp, Plus{});
    const S factor = math::NormalizeSum::factors<M>(&sum, S(0), options_);
    for (int j = lane_; j < args_.sizes.k; j += kWarp) {
      math::NormalizeSum::outputs(p[chosen[j]], factor, options_,
                                  reinterpret_cast<S*>(at(kWeights, j)));
      index(j) = chosen[j];
    }
  }

  FUSEWISE_INLINE void backward() const {
    using F = math::NormalizeSumBackward;
    const auto expert = [&](int j) {
      return min(max(index(j), int64_t{0}), int64_t{experts_ - 1});
    };
    const auto hold = [&](int j) {
      const S x[2] = {read(kLogits, expert(j)), read(kWeights, j)};
      return F::hold<M>(x, options_);
    };
    for (int e = lane_; e < experts_; e += kWarp) write(kLogitsGradient, e, 0);
    S sums[F::kSums] = {};
    for (int j = lane_; j < args_.sizes.k; j += kWarp) {
      S terms[F::kSums];
      F::terms(hold(j), terms);
      FUSEWISE_UNROLL(s, F::kSums) sums[s] += terms[s];
    }
    FUSEWISE_UNROLL(s, F::kSums) sums[s] = across_lanes(sums[s], kWarp, Plus{});
    const auto factors = F::factors<M>(sums, S(0), options_);
    __syncwarp();
    for (int j = lane_; j < args_.sizes.k; j += kWarp) {
      S gradient;
      F::outputs(hold(j), factors, options_, &gradient);
      write(kLogitsGradient, expert(j), gradient);
    }
  }

 private:
  using M = std::conditional_t<kStorage == Storage::Any64, math::Exact<double, math::Libm>,
                               math::Approximate<float, math::Full>>;

  FUSEWISE_INLINE const Port& port(int p) const { return args_.walk.map.port[p]; }
  FUSEWISE_INLINE char* at(int p, int64_t column) const { return start_.at(args_.walk, p, column); }
  FUSEWISE_INLINE S read(int p, int64_t column) const {
    return load_one<kStorage>(at(p, column), port(p).dtype);
  }
  FUSEWISE_INLINE void write(int p, int64_t column, S x) const {
    store_one<kStorage>(at(p, column), port(p).dtype, x);
  }
  FUSEWISE_INLINE int64_t& index(int j) const {
    return *reinterpret_cast<int64_t*>(at(kIndices, j));
  }

  FUSEWISE_INLINE void score(Key* keys, S* p) const {
    for (int first = lane_; first < experts_; first += kShare * kWarp) {
      Tile<kStorage, 1, kShare> tiles[2];
      S in[2][kShare];
      FUSEWISE_UNROLL(n, 2) {
        tiles[n].fetch(port(n), [&](int u) { return at(n, min(first + u * kWarp, experts_ - 1)); });
      }
      FUSEWISE_UNROLL(n, 2) tiles[n].decode(port(n), in[n]);
      FUSEWISE_UNROLL(u, kShare) {
        const S x[2] = {in[0][u], in[1][u]};
        S y[2];
        math::BiasedSigmoid::forward<M>(x, Options<S>{}, y);
        const int e = first + u * kWarp;
        if (e < experts_) p[e] = y[0], keys[e] = Ranking::key_of(y[1]);
      }
    }
    __syncwarp();
  }

  // A team of lanes takes each group.
  FUSEWISE_INLINE void drop_groups(Key* keys, Key* group_keys) const {
    const int groups = args_.sizes.groups;
    const int size = experts_ / groups;
    const int teams = power_of_two_covering(groups, kWarp);
    const int lanes = kWarp / teams;
    for (int first = 0; first < groups; first += teams) {
      const int group = first + lane_ / lanes;
      typename Ranking::TwoBest best;
      for (int i = lane_ % lanes; group < groups && i < size; i += lanes) {
        best.add(keys[group * size + i]);
      }
      for (int distance = 1; distance < lanes; distance *= 2) {
        const Key theirs = __shfl_xor_sync(kWholeWarp, best.first, distance);
        best.add(__shfl_xor_sync(kWholeWarp, best.second, distance));
        best.add(theirs);
      }
      if (group < groups && lane_ % lanes == 0) group_keys[group] = best.group_key();
    }
    __syncwarp();
    for (int group = lane_ / lanes; group < groups; group += teams) {
      if (Ranking::stays(group_keys, groups, group, args_.sizes.top_groups)) continue;
      for (int i = lane_ % lanes; i < size; i += lanes) keys[group * size + i] = Ranking::kOut;
    }
    __syncwarp();
  }

  // Each lane offers the best of its own experts, and alone touches their keys.
  FUSEWISE_INLINE void choose(Key* keys, Key* chosen) const {
    for (int j = 0; j < args_.sizes.k; ++j) {
      Key best = Ranking::kOut;
      uint32_t expert = 0;
#pragma unroll 8
      for (int e = lane_; e < experts_; e += kWarp) {
        if (keys[e] > best) best = keys[e], expert = e;
      }
      const uint32_t winner = ~warp_max(warp_max(best) == best ? ~expert : 0U);
      if (winner % kWarp == lane_) keys[winner] = Ranking::kOut, chosen[j] = winner;
    }
    __syncwarp();
  }

  const RouterArguments& args_;
  RowStart<kRouterPorts> start_;
  int experts_;
  int lane_;
  RowOptions<S> options_;
};

template <Storage kStorage, Direction kDirection>
__global__ void __launch_bounds__(tuning::kRouterWarps* kWarp)
    router_kernel(const __grid_constant__ RouterArguments args) {
  extern __shared__ __align__(8) char shared[];
  const uint32_t warp = threadIdx.x / kWarp;
  const uint32_t row = blockIdx.x * tuning::kRouterWarps + warp;
  if (row >= args.walk.map.indexer.count) return;
  const Token<kStorage> token(args, row);
  wait_for_inputs(args.walk.map.release_early);
  if constexpr (kDirection == Direction::Forward) {
    char* const own = shared + warp * Token<kStorage>::shared_bytes(args.walk.width, args.sizes);
    token.forward(reinterpret_cast<typename Token<kStorage>::Key*>(own));
  } else {
    token.backward();
  }
}

template <Storage kStorage>
void launch_piece(const RouterPlan& plan, const Plan& piece, Stream stream) {
  Ports ports;
  ports.add(slot::kLogits, 2, Role::Loose);
  ports.add(slot::kLogitsGradient, 3, Role::Loose);
  RouterArguments args{{}, plan.sizes, plan.row_options.as<float>(), plan.row_options};
  ports.fill(piece, args.walk);

  const bool forward = plan.direction == Direction::Forward;
  const size_t bytes =
      forward ? tuning::kRouterWarps * Token<kStorage>::shared_bytes(args.walk.width, plan.sizes)
              : 0;
  const Grid grid{ceil_div(args.walk.map.indexer.count, tuning::kRouterWarps), 1,
                  tuning::kRouterWarps * kWarp, bytes};
  args.walk.map.release_early = grid.releases_early();
  const auto kernel = forward ? router_kernel<kStorage, Direction::Forward>
                              : router_kernel<kStorage, Direction::Backward>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
}

}  // namespace

void launch_router(const RouterPlan& plan, Stream stream) {
  const auto run = plan.precision == Precision::Double ? launch_piece<Storage::Any64>
                                                       : launch_piece<Storage::Any32>;
  for_each_run_of_rows(plan, [&](const Plan& piece) { run(plan, piece, stream); });
}

}  // namespace fusewise::cuda
