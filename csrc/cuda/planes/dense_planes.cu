// The norms of the usual image: 16-bit data that is all dense the same way, with SiLU or no
// activation. Nothing has to be transposed, so a thread keeps to its own packs, and has the next
// ones copied to shared memory as it works.
//
// A thread has a fixed place in one dimension, and walks along the other, its way. A team is a few
// lanes whose packs are neighbours. If those lie along the way, each team has a place of its own.
// If they lie across it, each lane has, and the block's teams take the steps of the way in turn.
#include "cuda/common/precision.cuh"

#include <cuda_pipeline_primitives.h>

#include <concepts>
#include <optional>

#include "cuda/common/row_fragment.cuh"
#include "cuda/engine.h"
#include "math/planes/plane_table.h"

namespace fusewise::cuda {
namespace {

constexpr int kThreads = tuning::kDensePlaneThreads;
constexpr int kStages = tuning::kPlaneStages;
constexpr int kNoAct = int(ActivationRow::identity);
constexpr int kSilu = kFirstActLike[int(ActivationRow::silu)];
constexpr int kPivotRows = 4;  // Enough for 16 bits, even if one is an outlier.

// A bit for each input that is a whole image: x, and a gradient. The others are vectors.
template <class F>
constexpr unsigned kData = 1;
template <std::derived_from<math::GradientFormula> F>
constexpr unsigned kData<F> = 1 | 1 << F::kGrad;

struct WalkedOperand {
  KernelOperand packs;
  int64_t place_stride, way_stride, sample_stride;
};

struct DensePlaneArguments {
  WalkedOperand operand[slot::kCount];
  int places, way_length;
  int slice_length;
  int lanes;
  IntDivider place_blocks, slices;
  PlaneOptions<float> options;
  bool packs_lie_along;
  bool launch_dependents;
};

template <class F, DType kType, int kAct>
class DensePlaneThread {
 public:
  FUSEWISE_INLINE explicit DensePlaneThread(const DensePlaneArguments& args) : args_(args) {
    // Sums start from the end, so that they and the pass after them each begin with what L2 holds.
    const uint32_t block = kSums > 0 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const uint32_t strip = divide(block, args.place_blocks);
    const int own = block - strip * args.place_blocks.value;
    sample_ = divide(strip, args.slices);
    slice_ = strip - sample_ * args.slices.value;
    begin_ = slice_ * args.slice_length;
    place_ = args.packs_lie_along ? own * teams() + team() : (own * args.lanes + lane()) * kShare;
    end_ = place_ < args.places ? min(begin_ + args.slice_length, args.way_length) : begin_;
    step_ = args.packs_lie_along ? args.lanes * kShare : teams();
  }

  FUSEWISE_INLINE void run() {
    const int first = begin_ + (args_.packs_lie_along ? lane() * kShare : team());
    wait_for_inputs(args_.launch_dependents);
    FUSEWISE_UNROLL(stage, kStages - 1) request(first + stage * step_, stage);
    if (first < end_) hold();
#pragma unroll 1
    for (int at = first, stage = 0; at < end_; at += step_, stage = (stage + 1) % kStages) {
      request(at + (kStages - 1) * step_, (stage + kStages - 1) % kStages);
      step(at, stage);
    }
    FUSEWISE_UNROLL(s, kSums) store_sum(operand(slot::kSum + s), sums_[s]);
    if constexpr (F::kPivots) store_kept(operand(slot::kSum + kSums), in_[kInputs]);
  }

 private:
  using M = math::Approximate<float, typename F::ShortPrecision>;
  static constexpr int kInputs = F::kInputs;
  static constexpr int kSums = F::kSums;

  static FUSEWISE_INLINE bool is_data(int n) { return (kData<F> >> n & 1) != 0; }

  FUSEWISE_INLINE int lane() const { return threadIdx.x & (args_.lanes - 1); }
  FUSEWISE_INLINE int team() const { return threadIdx.x >> (__ffs(args_.lanes) - 1); }
  FUSEWISE_INLINE int teams() const { return kThreads >> (__ffs(args_.lanes) - 1); }
  FUSEWISE_INLINE const WalkedOperand& operand(int s) const { return args_.operand[s]; }

  FUSEWISE_INLINE char* address(const WalkedOperand& of, int at) const {
    return of.packs.data + sample_ * of.sample_stride + place_ * of.place_stride +
           at * of.way_stride;
  }

  static FUSEWISE_INLINE char* staged(int stage, int n) {
    __shared__ uint4 packs[kStages][std::popcount(kData<F>)][kThreads];
    return reinterpret_cast<char*>(&packs[stage][n == 0 ? 0 : 1][threadIdx.x]);
  }

  FUSEWISE_INLINE void load_vector(int n, int at) {
    Tile<Storage::Any32, kShare, 1>::load(
        operand(n).packs, [&](int) { return address(operand(n), at); }, in_[n]);
  }

  FUSEWISE_INLINE void request(int at, int stage) const {
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_data(n) && at < end_) {
        __pipeline_memcpy_async(staged(stage, n), address(operand(n), at), 16);
      }
    }
    __pipeline_commit();
  }

  // What is the same all along the way stays in registers.
  FUSEWISE_INLINE void hold() {
    FUSEWISE_UNROLL(n, kInputs) {
      if (!is_data(n) && operand(n).way_stride == 0) load_vector(n, 0);
    }
    if constexpr (F::kPivots) find_pivot(in_[kInputs]);
  }

  FUSEWISE_INLINE void find_pivot(float* pivot) const {
    float x[kShare];
    if (args_.packs_lie_along) {
      load_pack<kType, kShare>(address(operand(0), begin_), x);
      const float mean = chunk_sum<kShare>(x, /*lanes=*/1) * (1.0F / kShare);
      FUSEWISE_UNROLL(i, kShare) pivot[i] = mean;
      return;
    }
    FUSEWISE_UNROLL(row, kPivotRows) {
      load_pack<kType, kShare>(address(operand(0), min(begin_ + row, end_ - 1)), x);
      FUSEWISE_UNROLL(i, kShare) pivot[i] += x[i] * (1.0F / kPivotRows);
    }
  }

  FUSEWISE_INLINE void step(int at, int stage) {
    FUSEWISE_UNROLL(n, kInputs) {
      if (!is_data(n) && operand(n).way_stride != 0) load_vector(n, at);
    }
    __pipeline_wait_prior(kStages - 1);
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_data(n)) load_pack<kType, kShare>(staged(stage, n), in_[n]);
    }
    [[maybe_unused]] float out[kShare];
    FUSEWISE_UNROLL(i, kShare) {
      float x[kInputs + 1], y[kSums + 1];
      FUSEWISE_UNROLL(n, kInputs + int(F::kPivots)) x[n] = in_[n][i];
      F::apply(x, math::AnyAct<M, float>{kAct, args_.options.parameter}, args_.options, y);
      out[i] = y[0];
      FUSEWISE_UNROLL(s, kSums) sums_[s][i] += y[s];
    }
    if constexpr (kSums == 0) {
      store_pack<kType, kShare>(address(operand(slot::kPlaneOutput), at), out);
    }
  }

  FUSEWISE_INLINE void store_sum(const WalkedOperand& to, float (&sums)[kShare]) const {
    if (to.packs.data == nullptr) return;
    if (args_.packs_lie_along) {
      sums[0] = chunk_sum<kShare>(sums, args_.lanes);
    } else {
      sum_lanes<kThreads>(sums, team(), teams(), args_.lanes);
    }
    store_kept(to, sums);
  }

  // The first of the threads that share a way stores for them all.
  FUSEWISE_INLINE void store_kept(const WalkedOperand& to, const float* values) const {
    if (place_ >= args_.places) return;
    if (args_.packs_lie_along) {
      if (lane() == 0) store_pack<DType::Float32, 1>(address(to, slice_), values);
    } else if (team() == 0) {
      store_pack<DType::Float32, kShare>(address(to, slice_), values);
    }
  }

  const DensePlaneArguments& args_;
  uint32_t sample_, slice_;
  int place_, begin_, end_, step_;
  float in_[kInputs + 1][kShare] = {};
  float sums_[kSums + 1][kShare] = {};
};

template <class F, DType kType, int kAct>
__global__ void __launch_bounds__(kThreads)
    dense_plane_kernel(const __grid_constant__ DensePlaneArguments args) {
  DensePlaneThread<F, kType, kAct>(args).run();
}

// Null for another activation.
template <class F, DType kType>
const void* kernel_for(int act) {
  if (!F::kActivates || act == kNoAct) {
    return reinterpret_cast<const void*>(dense_plane_kernel<F, kType, kNoAct>);
  }
  constexpr int kOther = F::kActivates ? kSilu : kNoAct;
  return act == kSilu ? reinterpret_cast<const void*>(dense_plane_kernel<F, kType, kOther>)
                      : nullptr;
}

// How an operand's elements lie along the plan's first dimension, if packs can hold them.
std::optional<KernelOperand> packs_of(const PlanePlan& plan, int s) {
  const auto& [data, dtype, constant] = plan.operand[s];
  if (data == nullptr)
    return {{.constant32 = float(constant), .dtype = dtype, .form = Form::Absent}};
  if (plan.dim[0].stride[s] == 0) return {{.data = data, .dtype = dtype, .form = Form::Splat}};
  if (plan.dim[0].stride[s] != size_of(dtype)) return {};
  return {{.data = data,
           .dtype = dtype,
           .form = plan.has_aligned_lines(s, 0) ? Form::Dense : Form::Unaligned}};
}

template <class F>
int lanes_for(const PlanePlan& plan, bool packs_lie_along, int stored_packs) {
  const int64_t packs = plan.dim[0].size / kShare;
  if (F::kSums == 0) {
    return packs_lie_along ? power_of_two_covering(packs / stored_packs, kThreads)
                           : tuning::storing_lanes(packs);
  }
  return packs_lie_along ? tuning::lanes_along_sums(std::min(packs, plan.slice_length / kShare))
                         : tuning::lanes_across_sums(packs, std::popcount(kData<F>));
}

template <class F>
bool launch_if_dense_planes(const PlanePlan& given, Stream stream) {
  const PlanePlan plan = given.led_by(given.dense_dim(0));
  const int64_t longest = std::max(plan.dim[0].size, plan.dim[1].size);
  if (plan.precision != Precision::Short || plan.dim[0].size % kShare != 0 || longest > 1 << 30) {
    return false;
  }
  const DType dtype = plan.operand[0].dtype;
  const int act = plan.plane_options.act;
  const void* const kernel = dtype == DType::BFloat16 ? kernel_for<F, DType::BFloat16>(act)
                                                      : kernel_for<F, DType::Float16>(act);
  if (kernel == nullptr) return false;

  DensePlaneArguments args{};
  bool has_packed_vector = false;
  const unsigned data = kData<F> | (F::kSums == 0 ? 1U << slot::kPlaneOutput : 0);
  for (int s = 0; s < slot::kSum; ++s) {
    const std::optional<KernelOperand> packs = packs_of(plan, s);
    const bool is_data = (data >> s & 1) != 0;
    if (!packs || (is_data && (packs->form != Form::Dense || packs->dtype != dtype))) return false;
    has_packed_vector |= !is_data && packs->form >= Form::Dense;
    args.operand[s].packs = *packs;
  }
  // Without sums either dimension will do. Across its packs, a vector stays in registers.
  const int way = F::kSums > 0 ? plan.sum_dim : int(has_packed_vector);
  for (int s = 0; s < slot::kCount; ++s) {
    WalkedOperand& operand = args.operand[s];
    if (s >= slot::kSum) operand.packs.data = plan.operand[s].data;
    operand.place_stride = plan.dim[1 - way].stride[s];
    operand.way_stride = plan.dim[way].stride[s];
    operand.sample_stride = plan.dim[2].stride[s];
  }
  args.places = int(plan.dim[1 - way].size);
  args.way_length = int(plan.dim[way].size);
  args.packs_lie_along = way == 0;
  args.options = plan.plane_options.as<float>();

  const int stored = tuning::stored_packs(plan.elements());
  args.lanes = lanes_for<F>(plan, args.packs_lie_along, stored);
  const int teams = kThreads / args.lanes;
  const int step = args.packs_lie_along ? args.lanes * kShare : teams;
  args.slice_length = int(F::kSums > 0 ? plan.slice_length : step * stored);
  args.place_blocks = IntDivider::of(
      uint32_t(ceil_div(args.places, args.packs_lie_along ? teams : args.lanes * kShare)));
  args.slices = IntDivider::of(uint32_t(ceil_div(args.way_length, args.slice_length)));
  const Grid grid{plan.dim[2].size * args.place_blocks.value * args.slices.value, 1, kThreads};
  if (grid.blocks_x > INT32_MAX) return false;
  args.launch_dependents = grid.launches_dependents();
  launch(kernel, grid, &args, stream);
  return true;
}

}  // namespace

bool launch_dense_planes(const PlanePlan& plan, Stream stream) {
#define FUSEWISE_CASE(name, Formula)            \
  if (plan.plane_formula == PlaneFormula::name) \
    return launch_if_dense_planes<math::Formula>(plan, stream);
  FUSEWISE_IMAGE_FORMULAS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
  return false;
}

}  // namespace fusewise::cuda
