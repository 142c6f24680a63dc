// Cross-entropy and its backward. A row is too long to hold, so forward reads it once and rescales
// its running sum whenever the maximum rises (online softmax).
#include "cuda/common/precision.cuh"

#undef NDEBUG  // An assert is the only way for a kernel to raise.
#include <cassert>
#include <cfloat>

#include "cuda/common/operand_binder.h"
#include "cuda/common/row_fragment.cuh"
#include "cuda/engine.h"
#include "math/loss/cross_entropy.h"

namespace fusewise::cuda {
namespace {

enum LossOperand : int { kRowLogits, kTarget, kRowLoss, kStatistics, kGradient, kLossOperands };
constexpr int kRowArgmax = kGradient;
static_assert(slot::kArgmax == slot::kLogitsGradient);

struct LossArguments {
  RowWalk<kLossOperands> walk;
  int threads;  // For one row: a power of two. A block has one row, unless a warp has several.
  double per_class64;
  float per_class32;
  LossOptions<float> options32;
  LossOptions<double> options64;
};

struct ArgumentsWithExtras : LossArguments {
  const char* class_weight;
  const char* mean_weight;
};

// Each level has kernels of its own, so that it costs those below it nothing.
enum class Extras {
  None,
  PerRow,    // Z-loss, the argmax and the target's weight.
  PerClass,  // Also each class's weight, for smoothing.
};

template <Extras kExtras>
using ArgumentsOfLoss =
    std::conditional_t<kExtras == Extras::None, LossArguments, ArgumentsWithExtras>;

// One thread's work on a row. Any32 stands for float32 here.
template <Storage kStorage, bool kCaps, Extras kExtras>
class LossThread {
 public:
  FUSEWISE_INLINE explicit LossThread(const ArgumentsOfLoss<kExtras>& args)
      : args_(args),
        row_(own_row(args.threads)),
        start_(args.walk, row_),
        per_class_(in_precision<kStorage>(args.per_class32, args.per_class64)),
        options_(in_precision<kStorage>(args.options32, args.options64)) {
    options_.caps = kCaps;
    if constexpr (kExtras == Extras::None) options_.z_loss = 0, options_.weighted = false;
    thread_ = threadIdx.x & (args.threads - 1);
    wait_for_inputs(args.walk.map, args);
    target_ = *reinterpret_cast<const int64_t*>(at(kTarget, 0));
  }

  // A pack's columns depend on the width alone, and so does the order of the sum.
  FUSEWISE_INLINE void forward() const {
    const bool counts = is_live() && target_ != options_.ignore_index;
    const bool ranks =
        kExtras != Extras::None && args_.walk.map.operand[kRowArgmax].form != Form::Absent;
    const int64_t width = counts || (ranks && is_live()) ? args_.walk.width : 0;
    const int64_t packs = width / kShare;
    Running running;
    math::Argmax<S> best;
    for_each_turn(0, packs, [&](int64_t first, auto inside, const S* logits) {
      if (ranks) {
        math::Argmax<S, int> in_turn;  // A pack that is not inside repeats the first, and loses.
        FUSEWISE_UNROLL(i, kCount) in_turn.offer(logits[i], i);
        best.offer(in_turn.largest, column_of(first, in_turn.index));
      }
      running.template add<kCount>(
          logits, [&](int i) { return inside(i / kShare); },
          [&](int i) { return smoothing_weight(column_of(first, i)); }, options_);
    });
    for (int64_t column = packs * kShare + thread_; column < width; column += args_.threads) {
      const S logit = read(column);
      if (ranks) best.offer(logit, column);
      running.template add<1>(
          &logit, [](int) { return true; }, [&](int) { return smoothing_weight(column); },
          options_);
    }
    if (ranks) write_argmax(best);

    __shared__ S handed[3][kWarp];
    const auto larger = [](S a, S b) { return max(a, b); };
    S top = warp_allreduce(running.top, args_.threads, larger);
    if (args_.threads > kWarp) block_allreduce<1>(&top, handed, larger, kLowest);
    S sums[] = {running.sum * M::exp_factor(running.top - top), running.total};
    FUSEWISE_UNROLL(s, 2) sums[s] = warp_allreduce(sums[s], args_.threads, Plus{});
    if (args_.threads > kWarp) block_allreduce<2>(sums, handed + 1, Plus{});
    if (thread_ != 0 || !is_live()) return;

    const Softmax softmax{counts ? top : 0, counts ? FullMath<kStorage>::log(sums[0]) : 0};
    assert((!counts || uint64_t(target_) < uint64_t(width)) &&
           "fusewise.cross_entropy: a target is neither a class nor ignore_index");
    const S z = counts ? math::capped<M>(read(target_), options_) : 0;
    value(kRowLoss, 0) = counts ? softmax.loss(z, sums[1], per_class_, weights(), options_) : 0;
    value(kStatistics, 0) = softmax.top;
    value(kStatistics, 1) = softmax.log_sum;
  }

  // Packs start where the gradient's row is aligned.
  FUSEWISE_INLINE void backward() const {
    if (!is_live()) return;
    const Softmax softmax{value(kStatistics, 0), value(kStatistics, 1)};
    const math::LossGradient<S> gradient(softmax, value(kRowLoss, 0), per_class_, weights(),
                                         options_);
    const auto gradient_of = [&](S logit, bool is_target, S weight) {
      const S found = gradient.template of<M>(logit, S(is_target), weight, options_);
      return target_ == options_.ignore_index ? S(0) : found;
    };
    const int64_t width = args_.walk.width;
    const int64_t head =
        min(int64_t(-reinterpret_cast<uintptr_t>(at(kGradient, 0)) % 16 / kSize), width);
    const int64_t packs = (width - head) / kShare;
    // The row's ends come first, so that the loop below need keep no register for them.
    for (int64_t i = thread_; i < width - packs * kShare; i += args_.threads) {
      const int64_t column = i < head ? i : i + packs * kShare;
      store_one<kStorage>(at(kGradient, column), kDtype,
                          gradient_of(read(column), column == target_, smoothing_weight(column)));
    }
    for_each_turn(head, packs, [&](int64_t first, auto inside, S* logits) {
      const auto target = uint32_t(min(uint64_t(target_ - first), uint64_t{UINT32_MAX}));
      FUSEWISE_UNROLL(i, kCount) {
        const S weight = inside(i / kShare) ? smoothing_weight(column_of(first, i)) : 1;
        logits[i] = gradient_of(logits[i], target - i / kShare * pack_step() == i % kShare, weight);
      }
      Tile<kStorage, kShare, kPacks>::store(
          kDtype, [&](int u) { return at(kGradient, first) + u * pack_step() * kSize; }, inside,
          logits);
    });
  }

 private:
  using S = Scalar<kStorage>;
  using M = std::conditional_t<is_fixed(kStorage), typename FullMath<kStorage>::Cheaper,
                               FullMath<kStorage>>;
  using Softmax = math::Softmax<S>;
  static constexpr bool kDouble = kStorage == Storage::Any64;
  static constexpr DType kDtype = is_fixed(kStorage) ? dtype_of(kStorage)
                                  : kDouble          ? DType::Float64
                                                     : DType::Float32;
  static constexpr int kSize = size_of(kDtype);
  static constexpr int kPacks = tuning::loss_packs(kSize);
  static constexpr int kCount = kPacks * kShare;
  // Finite, so that logits of -infinity can be taken from it.
  static constexpr S kLowest = kDouble ? -DBL_MAX : -FLT_MAX;

  // Over the capped logits z so far.
  struct Running {
    S top = kLowest;
    S sum = 0;    // Of e^(z - top).
    S total = 0;  // Of z times its weight.

    template <int kMany, class Inside, class Weight>
    FUSEWISE_INLINE void add(const S* logits, Inside inside, Weight weight,
                             const LossOptions<S>& options) {
      S z[kMany];
      const S old_top = top;
      FUSEWISE_UNROLL(i, kMany) {
        z[i] = math::capped<M>(logits[i], options);
        top = max(top, z[i]);  // A pack that is not inside repeats one that is.
      }
      S own[2] = {};
      FUSEWISE_UNROLL(i, kMany) {
        if (inside(i)) own[0] += M::exp_factor(z[i] - top), own[1] += z[i] * weight(i);
      }
      sum = fma(sum, M::exp_factor(old_top - top), own[0]);
      total += own[1];
    }
  };

  static FUSEWISE_INLINE uint32_t own_row(int threads) {
    if (threads > kWarp) return blockIdx.x;
    return (blockIdx.x * blockDim.x + threadIdx.x) >> (__ffs(threads) - 1);
  }

  FUSEWISE_INLINE bool is_live() const { return row_ < args_.walk.map.offset_calc.count; }
  FUSEWISE_INLINE uint32_t pack_step() const { return args_.threads * kShare; }
  FUSEWISE_INLINE char* at(int operand, int64_t column) const {
    return start_.at(args_.walk, operand, 0) + column * kSize;
  }
  FUSEWISE_INLINE S& value(int operand, int i) const {
    return reinterpret_cast<S*>(at(operand, 0))[i];
  }
  FUSEWISE_INLINE S read(int64_t column) const {
    return load_one<kStorage>(at(kRowLogits, column), kDtype);
  }

  // Of logit i of the turn that starts at column `first`.
  FUSEWISE_INLINE int64_t column_of(int64_t first, int i) const {
    return first + i / kShare * pack_step() + i % kShare;
  }

  FUSEWISE_INLINE math::RowWeights<S> weights() const {
    if constexpr (kExtras != Extras::None) {
      if (options_.weighted && uint64_t(target_) < uint64_t(args_.walk.width)) {
        return {reinterpret_cast<const S*>(args_.class_weight)[target_],
                kExtras == Extras::PerClass ? *reinterpret_cast<const S*>(args_.mean_weight) : 1};
      }
    }
    return {1, 1};
  }

  // Without smoothing, only the target's weight counts.
  FUSEWISE_INLINE S smoothing_weight([[maybe_unused]] int64_t column) const {
    if constexpr (kExtras == Extras::PerClass) {
      return reinterpret_cast<const S*>(args_.class_weight)[column];
    } else {
      return 1;
    }
  }

  // The lowest index among the threads that hold the row's largest logit. The whole block calls it.
  FUSEWISE_INLINE void write_argmax(const math::Argmax<S>& own) const {
    __shared__ S values[1][kWarp];
    __shared__ int64_t indices[1][kWarp];
    const auto larger = [](S a, S b) { return math::larger(a, b); };
    S largest = warp_allreduce(own.largest, args_.threads, larger);
    if (args_.threads > kWarp) block_allreduce<1>(&largest, values, larger, S(-math::kInfinity));
    const auto lower = [](int64_t a, int64_t b) { return min(a, b); };
    const bool holds_it = own.largest == largest || own.largest != own.largest;
    int64_t index = warp_allreduce<int64_t>(holds_it ? own.index : INT64_MAX, args_.threads, lower);
    if (args_.threads > kWarp) block_allreduce<1, int64_t>(&index, indices, lower, INT64_MAX);
    if (thread_ == 0 && is_live()) *reinterpret_cast<int64_t*>(at(kRowArgmax, 0)) = index;
  }

  // Shares the `packs` from column `begin` on among the row's threads. Calls body(the first column
  // of this thread's turn, whether each of its packs is inside, their logits).
  template <class Body>
  FUSEWISE_INLINE void for_each_turn(int64_t begin, int64_t packs, Body body) const {
    const bool aligned = reinterpret_cast<uintptr_t>(at(kRowLogits, begin)) % 16 == 0;
    const KernelOperand logits{{}, kDtype, aligned ? Form::Dense : Form::Unaligned};
#pragma unroll 1
    for (int64_t pack = thread_; pack < packs; pack += kPacks * args_.threads) {
      const int64_t first = begin + pack * kShare;
      const int left = int(min(packs - pack, int64_t{INT32_MAX}));
      const auto inside = [&](int u) { return u == 0 || u * args_.threads < left; };
      const auto address = [&](int u) {
        return at(kRowLogits, first) + (inside(u) ? u : 0) * pack_step() * kSize;
      };
      S values[kCount];
      if constexpr (kDouble) {
        FUSEWISE_UNROLL(i, kCount)
          values[i] = reinterpret_cast<S*>(address(i / kShare))[i % kShare];
      } else {
        Tile<kStorage, kShare, kPacks>::prefetch_if_unaligned(logits, address);
        Tile<kStorage, kShare, kPacks>::load(logits, address, values);
      }
      body(first, inside, values);
    }
  }

  const ArgumentsOfLoss<kExtras>& args_;
  uint32_t row_;
  int thread_;
  RowStart<kLossOperands> start_;
  S per_class_;
  LossOptions<S> options_;
  int64_t target_;
};

template <Storage kStorage, bool kCaps, Extras kExtras, Direction kDirection>
__global__ void __launch_bounds__(tuning::kMostLossThreads,
                                  kStorage == Storage::Any64 ? 1 : tuning::kLossBlocksPerSm)
    loss_kernel(const __grid_constant__ ArgumentsOfLoss<kExtras> args) {
  const LossThread<kStorage, kCaps, kExtras> thread(args);
  kDirection == Direction::Forward ? thread.forward() : thread.backward();
}

template <Storage kStorage, Extras kExtras>
const void* loss_kernel_with(const LossPlan& plan) {
  using Kernel = void (*)(ArgumentsOfLoss<kExtras>);
  constexpr Kernel kKernels[2][2] = {{loss_kernel<kStorage, false, kExtras, Direction::Forward>,
                                      loss_kernel<kStorage, false, kExtras, Direction::Backward>},
                                     {loss_kernel<kStorage, true, kExtras, Direction::Forward>,
                                      loss_kernel<kStorage, true, kExtras, Direction::Backward>}};
  return reinterpret_cast<const void*>(kKernels[plan.loss_options.caps][int(plan.direction)]);
}

template <Storage kStorage>
const void* loss_kernel_of(const LossPlan& plan) {
  if (plan.has(slot::kMeanWeight)) return loss_kernel_with<kStorage, Extras::PerClass>(plan);
  const bool ranks = plan.direction == Direction::Forward && plan.has(slot::kArgmax);
  return ranks || plan.loss_options.weighted || plan.loss_options.z_loss != 0
             ? loss_kernel_with<kStorage, Extras::PerRow>(plan)
             : loss_kernel_with<kStorage, Extras::None>(plan);
}

const void* loss_kernel_for(const LossPlan& plan) {
  const DType dtype = plan.operand[slot::kLogits].dtype;
  if (dtype == DType::BFloat16) return loss_kernel_of<Storage::BFloat16>(plan);
  if (dtype == DType::Float16) return loss_kernel_of<Storage::Float16>(plan);
  return dtype == DType::Float32 ? loss_kernel_of<Storage::Any32>(plan)
                                 : loss_kernel_of<Storage::Any64>(plan);
}

}  // namespace

void launch_loss(const LossPlan& plan, Stream stream) {
  for_each_run_of_rows(plan, [&](const Plan& subplan) {
    OperandBinder binder;
    for (const int place :
         {slot::kLogits, slot::kTarget, slot::kRowLoss, slot::kStatistics, slot::kLogitsGradient}) {
      binder.reads(place, 1, operands::kLogits);
    }
    ArgumentsWithExtras args{};  // A plain kernel takes only their first part.
    binder.fill(subplan, args.walk);
    args.threads = power_of_two_covering(args.walk.width / tuning::kLossThreadElements,
                                         tuning::kMostLossThreads);
    args.per_class64 = 1 / double(args.walk.width);
    args.per_class32 = float(args.per_class64);
    args.options32 = plan.loss_options.as<float>();
    args.options64 = plan.loss_options;
    args.class_weight = plan.operand[slot::kClassWeight].data;
    args.mean_weight = plan.operand[slot::kMeanWeight].data;
    const int threads = args.threads > kWarp ? args.threads : tuning::kNarrowRowThreads;
    const Grid grid{ceil_div(args.walk.map.offset_calc.count, threads / args.threads), 1, threads};
    args.walk.map.launch_dependents = grid.launches_dependents();
    launch(loss_kernel_for(plan), grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
