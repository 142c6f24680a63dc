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

struct LossArguments {
  RowWalk<kLossOperands> walk;
  int threads;  // For one row: a power of two. A block has one row, unless a warp has several.
  double per_class64;
  float per_class32;
  LossOptions<float> options32;
  LossOptions<double> options64;
};

// One thread's work on a row. Any32 stands for float32 here.
template <Storage kStorage, bool kCaps>
class LossThread {
 public:
  FUSEWISE_INLINE explicit LossThread(const LossArguments& args)
      : args_(args),
        row_(own_row(args.threads)),
        start_(args.walk, row_),
        per_class_(in_precision<kStorage>(args.per_class32, args.per_class64)),
        options_(in_precision<kStorage>(args.options32, args.options64)) {
    options_.caps = kCaps;
    thread_ = threadIdx.x & (args.threads - 1);
    wait_for_inputs(args.walk.map, args);
    target_ = *reinterpret_cast<const int64_t*>(at(kTarget, 0));
  }

  // A pack's columns depend on the width alone, and so does the order of the sum.
  FUSEWISE_INLINE void forward() const {
    const bool counts = is_live() && target_ != options_.ignore_index;
    const int64_t width = counts ? args_.walk.width : 0;
    const int64_t packs = width / kShare;
    Running running;
    for_each_turn(0, packs, [&](int64_t, auto inside, const S* logits) {
      running.template add<kCount>(logits, [&](int i) { return inside(i / kShare); }, options_);
    });
    for (int64_t column = packs * kShare + thread_; column < width; column += args_.threads) {
      const S logit = read(column);
      running.template add<1>(&logit, [](int) { return true; }, options_);
    }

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
    value(kRowLoss, 0) = counts ? softmax.loss(z, sums[1], per_class_, options_) : 0;
    value(kStatistics, 0) = softmax.top;
    value(kStatistics, 1) = softmax.log_sum;
  }

  // Packs start where the gradient's row is aligned.
  FUSEWISE_INLINE void backward() const {
    if (!is_live()) return;
    const Softmax softmax{value(kStatistics, 0), value(kStatistics, 1)};
    const S grad = value(kRowLoss, 0);
    const auto gradient_of = [&](S logit, bool is_target) {
      const S found = softmax.template gradient<M>(logit, S(is_target), grad, per_class_, options_);
      return target_ == options_.ignore_index ? S(0) : found;
    };
    const int64_t width = args_.walk.width;
    const int64_t head =
        min(int64_t(-reinterpret_cast<uintptr_t>(at(kGradient, 0)) % 16 / kSize), width);
    const int64_t packs = (width - head) / kShare;
    for_each_turn(head, packs, [&](int64_t first, auto inside, S* logits) {
      const auto target = uint32_t(min(uint64_t(target_ - first), uint64_t{UINT32_MAX}));
      FUSEWISE_UNROLL(i, kCount) {
        logits[i] = gradient_of(logits[i], target - i / kShare * pack_step() == i % kShare);
      }
      Tile<kStorage, kShare, kPacks>::store(
          kDtype, [&](int u) { return at(kGradient, first) + u * pack_step() * kSize; }, inside,
          logits);
    });
    for (int64_t i = thread_; i < width - packs * kShare; i += args_.threads) {
      const int64_t column = i < head ? i : i + packs * kShare;
      store_one<kStorage>(at(kGradient, column), kDtype,
                          gradient_of(read(column), column == target_));
    }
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
    S total = 0;  // Of z.

    template <int kMany, class Inside>
    FUSEWISE_INLINE void add(const S* logits, Inside inside, const LossOptions<S>& options) {
      S z[kMany];
      const S old_top = top;
      FUSEWISE_UNROLL(i, kMany) {
        z[i] = math::capped<M>(logits[i], options);
        top = max(top, z[i]);  // A pack that is not inside repeats one that is.
      }
      S own[2] = {};
      FUSEWISE_UNROLL(i, kMany) {
        if (inside(i)) own[0] += M::exp_factor(z[i] - top), own[1] += z[i];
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

  const LossArguments& args_;
  uint32_t row_;
  int thread_;
  RowStart<kLossOperands> start_;
  S per_class_;
  LossOptions<S> options_;
  int64_t target_;
};

template <Storage kStorage, bool kCaps, Direction kDirection>
__global__ void __launch_bounds__(tuning::kMostLossThreads,
                                  kStorage == Storage::Any64 ? 1 : tuning::kLossBlocksPerSm)
    loss_kernel(const __grid_constant__ LossArguments args) {
  const LossThread<kStorage, kCaps> thread(args);
  kDirection == Direction::Forward ? thread.forward() : thread.backward();
}

template <Storage kStorage>
const void* loss_kernel_of(const LossPlan& plan) {
  using Kernel = void (*)(LossArguments);
  constexpr Kernel kKernels[2][2] = {{loss_kernel<kStorage, false, Direction::Forward>,
                                      loss_kernel<kStorage, false, Direction::Backward>},
                                     {loss_kernel<kStorage, true, Direction::Forward>,
                                      loss_kernel<kStorage, true, Direction::Backward>}};
  return reinterpret_cast<const void*>(kKernels[plan.loss_options.caps][int(plan.direction)]);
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
    LossArguments args{};
    binder.fill(subplan, args.walk);
    args.threads = power_of_two_covering(args.walk.width / tuning::kLossThreadElements,
                                         tuning::kMostLossThreads);
    args.per_class64 = 1 / double(args.walk.width);
    args.per_class32 = float(args.per_class64);
    args.options32 = plan.loss_options.as<float>();
    args.options64 = plan.loss_options;
    const int threads = args.threads > kWarp ? args.threads : tuning::kNarrowRowThreads;
    const Grid grid{ceil_div(args.walk.map.offset_calc.count, threads / args.threads), 1, threads};
    args.walk.map.launch_dependents = grid.launches_dependents();
    launch(loss_kernel_for(plan), grid, &args, stream);
  });
}

}  // namespace fusewise::cuda
