// The routers and their backward. A warp takes one token.
#include "cuda/common/precision.cuh"

#include <bit>

#include "cuda/common/operand_binder.h"
#include "cuda/common/row_fragment.cuh"
#include "cuda/common/split.h"
#include "cuda/engine.h"
#include "math/elementwise/formulas.h"
#include "math/moe/ranking.h"
#include "math/moe/routing.h"

namespace fusewise::cuda {
namespace {

enum RouterOperand : int { kLogits, kBias, kLogitsGradient, kWeights, kIndices, kRouterOperands };

struct RouterArguments {
  RowWalk<kRouterOperands> walk;
  RouterSizes sizes;
  bool over_all;  // Whether a softmax is that of all experts, and not of the chosen.
  int group_packs;
  int team_bits;          // A team of 2^team_bits lanes takes a group.
  uint32_t shared_bytes;  // Of a warp.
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
    return warp_allreduce(key, kWarp, [](Key a, Key b) { return max(a, b); });
  }
}

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T at[kWidth];
};

template <int kVariant, bool kSoftmax>
class Token {
 public:
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  using S = Scalar<kStorage>;
  using Ranking = math::Ranking<S>;
  using Key = typename Ranking::Key;

  FUSEWISE_INLINE Token(const RouterArguments& args, uint32_t row)
      : args_(args),
        start_(args.walk, row),
        experts_(int(args.walk.width)),
        lane_(threadIdx.x % kWarp),
        options_(in_precision<kStorage>(args.options32, args.options64)) {}

  // `shared` has a key and a probability (or a logit) for each expert, then the chosen, then the
  // groups' keys.
  FUSEWISE_INLINE void forward(Key* shared) const {
    Key* const keys = shared;
    S* const p = reinterpret_cast<S*>(keys + experts_);
    Key* const chosen = keys + 2 * experts_;
    score(packs(keys), packs(p));
    if (!kSoftmax && args_.sizes.top_groups < args_.sizes.groups) {
      drop_groups(packs(keys), chosen + args_.sizes.k);
    }
    choose(keys, chosen);

    const auto share_of = [&](int expert) {
      const S shifted = p[expert] - p[chosen[0]];
      return kSoftmax ? math::NormalizeExp::hold<M>(&shifted, options_) : p[expert];
    };
    S sum = 0;
#pragma unroll 1
    for (int j = lane_; j < (over_all() ? experts_ : args_.sizes.k); j += kWarp) {
      sum += share_of(over_all() ? j : int(chosen[j]));
    }
    sum = warp_allreduce(sum, kWarp, Plus{});
    const auto factor = math::NormalizeSum::factors<M>(&sum, S(0), options_);
#pragma unroll 1
    for (int j = lane_; j < args_.sizes.k; j += kWarp) {
      math::NormalizeSum::outputs(share_of(int(chosen[j])), factor, options_,
                                  reinterpret_cast<S*>(at(kWeights, j)));
      index(j) = chosen[j];
    }
  }

  FUSEWISE_INLINE void backward() const {
    using F = std::conditional_t<kSoftmax, math::NormalizeExpBackward, math::NormalizeSumBackward>;
    const auto expert = [&](int j) {
      return min(max(index(j), int64_t{0}), int64_t{experts_ - 1});
    };
    const S top = kSoftmax ? read(kLogits, expert(0)) : 0;
    const auto hold = [&](int64_t column, S grad) {
      const S x[2] = {read(kLogits, column) - top, grad};
      return F::template hold<M>(x, options_);
    };
    if (!over_all()) clear_gradient();
    S sums[F::kSums] = {};
    for (int j = lane_; j < args_.sizes.k; j += kWarp) {
      S terms[F::kSums];
      F::terms(hold(expert(j), read(kWeights, j)), terms);
      FUSEWISE_UNROLL(s, F::kSums) sums[s] += terms[s];
    }
    if (over_all()) {
      sums[0] = 0;
      for (int e = lane_; e < experts_; e += kWarp) sums[0] += hold(e, 0).p;
    }
    FUSEWISE_UNROLL(s, F::kSums) sums[s] = warp_allreduce(sums[s], kWarp, Plus{});
    const auto factors = F::template factors<M>(sums, S(0), options_);
    const auto emit = [&](int64_t column, S grad) {
      S gradient;
      F::outputs(hold(column, grad), factors, options_, &gradient);
      write(kLogitsGradient, column, gradient);
    };
    for (int e = lane_; over_all() && e < experts_; e += kWarp) emit(e, 0);
    __syncwarp();
    for (int j = lane_; j < args_.sizes.k; j += kWarp) emit(expert(j), read(kWeights, j));
  }

 private:
  using M = FullMath<kStorage>;
  using Fragment = RowFragment<kRouterOperands, kWidth, 1>;
  using Share = Tile<kStorage, kWidth, Fragment::kPacks>;
  using Keys = Pack<Key, kWidth>;

  // The two best experts that a lane has left.
  struct Offers {
    Key key[2] = {Ranking::kOut, Ranking::kOut};
    uint32_t expert[2] = {~0U, ~0U};
  };

  template <class T>
  static FUSEWISE_INLINE Pack<T, kWidth>* packs(T* values) {
    return reinterpret_cast<Pack<T, kWidth>*>(values);
  }

  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }
  FUSEWISE_INLINE char* at(int p, int64_t column) const { return start_.at(args_.walk, p, column); }
  FUSEWISE_INLINE S read(int p, int64_t column) const {
    return load_one<kStorage>(at(p, column), operand(p).dtype);
  }
  FUSEWISE_INLINE void write(int p, int64_t column, S x) const {
    store_one<kStorage>(at(p, column), operand(p).dtype, x);
  }
  FUSEWISE_INLINE int64_t& index(int j) const {
    return *reinterpret_cast<int64_t*>(at(kIndices, j));
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_fragment(Body body) const {
#pragma unroll 1
    for (int first = 0; first < experts_; first += kShare * kWarp) {
      body(Fragment(args_.walk, first, lane_, kWarp, kWarp));
    }
  }

  FUSEWISE_INLINE bool over_all() const { return kSoftmax && args_.over_all; }

  FUSEWISE_INLINE void clear_gradient() const {
    for_each_fragment([&](const Fragment& fragment) {
      const S zeros[kShare] = {};
      Share::store(
          operand(kLogitsGradient).dtype,
          [&](int u) { return fragment.address(start_, kLogitsGradient, u); },
          [&](int u) { return fragment.inside(u); }, zeros);
    });
  }

  FUSEWISE_INLINE void score(Keys* keys, Pack<S, kWidth>* p) const {
    for_each_fragment([&](const Fragment& fragment) {
      Share tiles[2];
      S in[2][kShare];
      FUSEWISE_UNROLL(n, 2) {
        tiles[n].fetch(operand(n), [&](int u) { return fragment.address(start_, n, u); });
      }
      FUSEWISE_UNROLL(n, 2) tiles[n].decode(operand(n), in[n]);
      FUSEWISE_UNROLL(u, Fragment::kPacks) {
        Keys own_keys;
        Pack<S, kWidth> own_p;
        FUSEWISE_UNROLL(i, kWidth) {
          const S x[2] = {in[0][u * kWidth + i], in[1][u * kWidth + i]};
          // A softmax keeps the order of the logits. Adding 0 lets -0 tie with 0.
          S y[2] = {x[0], x[0] + 0};
          if constexpr (!kSoftmax) math::BiasedSigmoid::forward<M>(x, Options<S>{}, y);
          own_p.at[i] = y[0];
          own_keys.at[i] = kSoftmax ? Ranking::key_of_logit(y[1]) : Ranking::key_of(y[1]);
        }
        const uint32_t place = uint32_t(fragment.first() + fragment.column(u)) / kWidth;
        if (fragment.inside(u)) p[place] = own_p, keys[place] = own_keys;
      }
    });
    __syncwarp();
  }

  FUSEWISE_INLINE void drop_groups(Keys* keys, Key* group_keys) const {
    const int groups = args_.sizes.groups;
    const int size = args_.group_packs;
    const int lanes = 1 << args_.team_bits;
    const int teams = kWarp >> args_.team_bits;
    const int team = lane_ >> args_.team_bits;
    const int member = lane_ & (lanes - 1);
#pragma unroll 1
    for (int first = 0; first < groups; first += teams) {
      const int group = first + team;
      typename Ranking::TwoBest best;
#pragma unroll 1
      for (int i = member; group < groups && i < size; i += lanes) {
        const Keys some = keys[group * size + i];
        FUSEWISE_UNROLL(j, kWidth) best.add(some.at[j]);
      }
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
        const Key theirs = __shfl_xor_sync(kWholeWarp, best.first, distance);
        best.add(__shfl_xor_sync(kWholeWarp, best.second, distance));
        best.add(theirs);
      }
      if (group < groups && member == 0) group_keys[group] = best.group_key();
    }
    __syncwarp();
    Keys out;
    FUSEWISE_UNROLL(j, kWidth) out.at[j] = Ranking::kOut;
    const int kept = args_.sizes.top_groups;
    const bool bisects = groups > tuning::kManyGroups;
    typename Ranking::Cutoff cutoff{};
    if (bisects) {
      const auto sum = [](int count) { return warp_allreduce(count, kWarp, Plus{}); };
      cutoff = Ranking::cutoff(group_keys, groups, kept, lane_, kWarp, sum);
    }
#pragma unroll 1
    for (int group = team; group < groups; group += teams) {
      if (bisects ? cutoff.keeps(group_keys[group], group)
                  : Ranking::stays(group_keys, groups, group, kept)) {
        continue;
      }
#pragma unroll 1
      for (int i = member; i < size; i += lanes) keys[group * size + i] = out;
    }
    __syncwarp();
  }

  FUSEWISE_INLINE Offers offers_of(const Keys* keys) const {
    Offers offers;
#pragma unroll 1
    for (int place = lane_; place * kWidth < experts_; place += kWarp) {
      const Keys some = keys[place];
      FUSEWISE_UNROLL(i, kWidth) {
        const Key key = some.at[i];
        const uint32_t expert = place * kWidth + i;
        if (key > offers.key[1]) offers.expert[1] = expert;
        if (key > offers.key[0]) offers.expert[1] = offers.expert[0], offers.expert[0] = expert;
        offers.key[1] = max(offers.key[1], min(key, offers.key[0]));
        offers.key[0] = max(offers.key[0], key);
      }
    }
    return offers;
  }

  // Each lane offers the best of its own experts, and alone touches their keys. The lanes look
  // through them again only when one has had both its offers taken.
  FUSEWISE_INLINE void choose(Key* keys, Key* chosen) const {
    for (int j = 0; j < args_.sizes.k;) {
      Offers offers = offers_of(packs(keys));
      int taken = 0;
      do {
        const bool leads = warp_max(offers.key[0]) == offers.key[0];
        const uint32_t winner = ~warp_max(leads ? ~offers.expert[0] : 0U);
        if (winner == offers.expert[0]) {
          keys[winner] = Ranking::kOut, chosen[j] = winner;
          offers.key[0] = offers.key[1], offers.expert[0] = offers.expert[1];
          ++taken;
        }
      } while (++j < args_.sizes.k && !__any_sync(kWholeWarp, taken == 2));
    }
    __syncwarp();
  }

  const RouterArguments& args_;
  RowStart<kRouterOperands> start_;
  int experts_;
  int lane_;
  RowOptions<S> options_;
};

constexpr int kMostThreads = tuning::router_warps(0) * kWarp;

template <int kVariant, Direction kDirection, bool kSoftmax>
__global__ void __launch_bounds__(kMostThreads)
    router_kernel(const __grid_constant__ RouterArguments args) {
  extern __shared__ __align__(16) char shared[];
  const uint32_t warp = threadIdx.x / kWarp;
  const uint32_t row = blockIdx.x * (blockDim.x / kWarp) + warp;
  if (row >= args.walk.map.offset_calc.count) return;
  const Token<kVariant, kSoftmax> token(args, row);
  wait_for_inputs(args.walk.map, args);
  if constexpr (kDirection == Direction::Forward) {
    char* const own = shared + warp * args.shared_bytes;
    token.forward(reinterpret_cast<typename Token<kVariant, kSoftmax>::Key*>(own));
  } else {
    token.backward();
  }
}

template <Direction kDirection, bool kSoftmax>
const void* router_kernel_of(int variant) {
  static const ByVariant kernels = by_variant([]<class V>(V) {
    if constexpr (is_fixed(kVariants[V::value].storage)) {
      return static_cast<const void*>(nullptr);
    } else {
      return &router_kernel<V::value, kDirection, kSoftmax>;
    }
  });
  return kernels[variant];
}

template <Direction kDirection>
const void* kernel_for(Scoring scoring, int variant) {
  return scoring == Scoring::Sigmoid ? router_kernel_of<kDirection, false>(variant)
                                     : router_kernel_of<kDirection, true>(variant);
}

void launch_subplan(const RouterPlan& plan, const Plan& subplan, Stream stream) {
  const RouterSizes& sizes = plan.sizes;
  const int experts = int(plan.dim[0].size);
  const int group_size = experts / sizes.groups;
  OperandBinder binder;
  binder.reads(slot::kLogits, 1, operands::kLogits);
  binder.reads(slot::kRouterBias, 1, operands::kBias);
  binder.writes(slot::kLogitsGradient, 1, operands::kLogits);
  binder.writes(slot::kWeights, 1, operands::kExpertWeights);
  binder.writes(slot::kIndices, 1, operands::kExpertIndices);
  // A pack must lie within one group.
  binder.fit(subplan, Pairing::None,
             {.may_be_fixed = false, .widest = group_size % 4 == 0 ? 4 : 1});

  RouterArguments args{};
  binder.fill(subplan, args.walk);
  args.sizes = sizes;
  args.over_all = plan.scoring == Scoring::SoftmaxOfAll;
  args.group_packs = group_size / binder.width();
  args.team_bits = std::countr_zero(unsigned(kWarp / power_of_two_covering(sizes.groups, kWarp)));
  args.options32 = plan.row_options.as<float>();
  args.options64 = plan.row_options;
  const bool forward = plan.direction == Direction::Forward;
  if (forward) {
    const int key_bytes = plan.precision == Precision::Double ? sizeof(double) : sizeof(float);
    args.shared_bytes = ceil_div((2 * experts + sizes.k + sizes.groups) * key_bytes, 16) * 16;
  }
  const int warps = tuning::router_warps(args.shared_bytes);
  const Grid grid{ceil_div(args.walk.map.offset_calc.count, warps), 1, warps * kWarp,
                  warps * args.shared_bytes};
  args.walk.map.launch_dependents = grid.launches_dependents();
  const auto find = forward ? kernel_for<Direction::Forward> : kernel_for<Direction::Backward>;
  launch(find(plan.scoring, binder.variant()), grid, &args, stream);
}

}  // namespace

void launch_router(const RouterPlan& plan, Stream stream) {
  for_each_run_of_rows(plan, [&](const Plan& subplan) { launch_subplan(plan, subplan, stream); });
}

}  // namespace fusewise::cuda
