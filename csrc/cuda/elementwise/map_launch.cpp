// The host side of the map engine: picks a kernel and a grid for a plan.
#include <algorithm>
#include <numeric>

#include "cuda/common/launch.h"
#include "cuda/common/operand_binder.h"
#include "cuda/elementwise/map_kernels.h"
#include "cuda/engine.h"
#include "math/elementwise/table.h"

namespace fusewise::cuda {
namespace {

template <Direction kDirection>
const Kernels& kernels_for(FormulaId id) {
  if (id.family == Family::Unary) return kernels_of<Family::Unary, kDirection>(id.row);
  if (id.family == Family::Gated) return kernels_of<Family::Gated, kDirection>(id.row);
  return kernels_of<Family::Arithmetic, kDirection>(id.row);
}

bool is_small(const Plan& plan) {
  return plan.direction == Direction::Forward && plan.elements() <= tuning::kSmallElements;
}

OperandBinder bind_operands(const Plan& plan, const Kernels& kernels) {
  const bool pairs = kernels.biases == 2;
  const bool backward = plan.direction == Direction::Backward;
  OperandBinder binder;
  binder.reads(slot::kInput, kernels.inputs, operands::kX, pairs);
  binder.reads(slot::kBias, kernels.biases, operands::kBias, pairs);
  binder.writes(slot::kOutput, kernels.outputs, kOut, pairs && backward);
  // The sums of all broadcast inputs are written as a bias's is.
  if (plan.sum_dim >= 0) binder.writes(slot::kSum, kernels.outputs, operands::kBias);
  VariantLimits limits;
  // A kernel of one 16-bit type has only the approximations that suit it.
  limits.may_be_fixed = plan.precision == Precision::Short;
  if (is_small(plan)) limits.widest = tuning::kSmallPack;
  if (count_axes(plan) > kUsualAxes) limits.widest = 1;
  binder.fit(plan, pairs ? pairing_of(plan) : Pairing::None, limits);
  return binder;
}

// How many elements a thread should add up.
int64_t sum_elements(const Plan& plan) {
  int narrowest = size_of(DType::Float64);
  for (int s = slot::kInput; s < slot::kBias; ++s) {
    if (plan.has(s)) narrowest = std::min(narrowest, size_of(plan.operand[s].dtype));
  }
  return tuning::kSumBytes / narrowest;
}

// How many threads of a block share a sum of `length` packs, of which there are `places`.
int lanes_per_sum(const Plan& plan, int64_t length, int64_t places, int width) {
  constexpr int kThreads = tuning::kSumThreads;
  if (plan.sum_dim == 0) {
    // With few sums, more threads to each fill the chip.
    const int64_t to_fill = tuning::kSumThreadsToFill / places;
    const int64_t wanted = std::max({length * width / sum_elements(plan), to_fill, int64_t{kWarp}});
    return power_of_two_covering(std::min(length, wanted), kThreads);
  }
  const int most_columns = tuning::sum_block_columns(plan.elements());
  const int columns = power_of_two_covering(places, most_columns / width);
  return power_of_two_covering(length, std::max(1, kThreads / columns));
}

// One kernel launch for a plan that fits the offset calculator.
class MapLaunch {
 public:
  MapLaunch(const Plan& plan, const Kernels& kernels)
      : plan_(plan), kernels_(kernels), binder_(bind_operands(plan, kernels)) {}

  // A kernel's arguments are sized by the number of its operands, so this counts up to that.
  template <int kOperands = 2>
  void run(Stream stream) const {
    if constexpr (kOperands < slot::kCount) {
      if (kOperands < binder_.count()) return run<kOperands + 1>(stream);
    }
    map_axes(binder_.width()) == kAllAxes ? run_sized<kOperands, kAllAxes>(stream)
                                          : run_sized<kOperands, kUsualAxes>(stream);
  }

 private:
  template <int kOperands, int kAxes>
  void run_sized(Stream stream) const {
    plan_.sum_dim < 0 ? run_map<kOperands, kAxes>(stream) : run_sum<kOperands, kAxes>(stream);
  }

  template <int kOperands, int kAxes>
  void fill(KernelArguments<kOperands, kAxes>& args) const {
    binder_.fill(plan_, args);
    if (plan_.formula.family == Family::Arithmetic) return;
    args.activation = uint8_t(kFirstActLike[plan_.formula.row]);
  }

  template <int kOperands, int kAxes>
  void run_map(Stream stream) const {
    KernelArguments<kOperands, kAxes> args{};
    fill(args);
    const int variant = binder_.variant();
    const bool small = is_small(plan_) && kernels_.small[variant];
    const int64_t packs =
        int64_t{tuning::kMapThreads} * (small ? 1 : map_packs(kVariants[variant], kernels_.inputs));
    const Grid grid{ceil_div(args.offset_calc.count, packs), 1, tuning::kMapThreads};
    args.launch_dependents = grid.launches_dependents();
    launch((small ? kernels_.small : kernels_.map)[variant], grid, &args, stream);
  }

  template <int kOperands, int kAxes>
  void run_sum(Stream stream) const {
    SumArguments<kOperands, kAxes> args{};
    fill(args.map);
    args.along_rows = plan_.sum_dim == 0;
    const int pack = args.along_rows ? binder_.width() : 1;
    const Dim& summed = plan_.dim[plan_.sum_dim];
    args.length = summed.size / pack;
    args.slice_length = ceil_div(args.length, plan_.slices);
    for (int p = 0; p < kOperands; ++p) {
      const int s = binder_.slot_of(p);
      args.step[p] = summed.stride[s] * (s < slot::kSum ? pack : 1);
      args.element_stride[p] = uint32_t(plan_.dim[0].stride[s]);
    }
    args.lanes =
        lanes_per_sum(plan_, args.slice_length, args.map.offset_calc.count, binder_.width());
    const int places = tuning::kSumThreads / args.lanes;
    const Grid grid{ceil_div(args.map.offset_calc.count, places), plan_.slices,
                    tuning::kSumThreads};
    args.map.launch_dependents = grid.launches_dependents();
    launch(kernels_.sum[binder_.variant()], grid, &args, stream);
  }

  const Plan& plan_;
  const Kernels& kernels_;
  OperandBinder binder_;
};

}  // namespace

void launch_map(const Plan& plan, Stream stream) {
  if (launch_special_map(plan, stream)) return;
  const Kernels& kernels = plan.direction == Direction::Forward
                               ? kernels_for<Direction::Forward>(plan.formula)
                               : kernels_for<Direction::Backward>(plan.formula);
  const int64_t length = plan.dim[0].size;
  const bool ragged = plan.rank == 1 && plan.sum_dim < 0 && length % kWidestPack != 0;
  const Split split = ragged && length >= tuning::kSplitTailElements
                          ? Split{0, length / kWidestPack * kWidestPack}
                          : needed_split(plan, kAllAxes);
  for_each_32bit_split(
      plan, split, [&](const Plan& subplan) { MapLaunch(subplan, kernels).run(stream); }, kAllAxes);
}

void choose_sum_slices(Plan& plan, uint64_t candidates) {
  plan.sum_dim = pick_sum_dim(plan, candidates, tuning::kSumLongRow);
  // An estimate of the launch: any number of slices is right for any kernel.
  const bool along_rows = plan.sum_dim == 0;
  const int width = int(std::gcd(plan.dim[0].size, int64_t{kWidestPack}));
  const int64_t length = plan.dim[plan.sum_dim].size / (along_rows ? width : 1);
  const int64_t places = plan.elements() / width / length;
  const int lanes = lanes_per_sum(plan, length, places, width);
  const int64_t blocks = ceil_div(places, tuning::kSumThreads / lanes);
  const int64_t steps = ceil_div(length, lanes);
  const int64_t for_traffic = ceil_div(steps * width, sum_elements(plan));
  const int64_t to_fill =
      std::min(ceil_div(tuning::kSumBlocksToFill, blocks), steps / tuning::kSumFewestPacks);
  // A kernel counts the packs of a slice in 32 bits.
  const int64_t to_count = ceil_div(plan.dim[plan.sum_dim].size, int64_t{1} << 30);
  plan.slices =
      std::max(std::min(std::max(for_traffic, to_fill), tuning::kSumMostSlices), to_count);
}

}  // namespace fusewise::cuda
