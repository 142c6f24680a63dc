// The host side of the map engine: picks a kernel and a grid for a plan.
#include "cuda/engine.h"

#include <algorithm>

#include "cuda/launch.h"
#include "cuda/pieces.h"
#include "cuda/tuning.h"
#include "cuda/variant.h"

namespace fusewise::cuda {
namespace {

template <Direction kDirection>
const Kernels& kernels_for(FormulaId id) {
  if (id.family == Family::Unary) return kernels_of<Family::Unary, kDirection>(id.row);
  if (id.family == Family::Gated) return kernels_of<Family::Gated, kDirection>(id.row);
  return kernels_of<Family::Arithmetic, kDirection>(id.row);
}

bool is_bias(int s) { return s >= slot::kBias && s < slot::kOutput; }

// The first slot of the interleaved pair that `s` belongs to, or -1.
int pair_containing(const Plan& plan, int s) {
  if (s < slot::kInput + 2) return slot::kInput;
  if (is_bias(s)) return slot::kBias;
  const bool gradient = plan.direction == Direction::Backward && s >= slot::kOutput;
  return gradient && s < slot::kSum ? slot::kOutput : -1;
}

// The slot whose address a variant uses for `s`: of a pair, the one that comes first in memory.
int leading_slot(const Plan& plan, int s, Pairing pairing) {
  const int pair = pairing == Pairing::None ? -1 : pair_containing(plan, s);
  return pair < 0 ? s : pair + (pairing == Pairing::Swapped ? 1 : 0);
}

bool fits(const Plan& plan, Variant variant, Pairing pairing) {
  if ((variant.storage == Storage::Any64) != (plan.precision == Precision::Double)) return false;
  if (variant.width == 1) return true;
  if (plan.dim[0].size % variant.width != 0) return false;
  if (variant.paired != (pairing != Pairing::None)) return false;
  const bool fixed = variant.storage != Storage::Any32;
  const DType dtype = variant.storage == Storage::BFloat16 ? DType::BFloat16 : DType::Float16;
  // A forward kernel of one 16-bit type has only the short approximations.
  if (fixed && plan.direction == Direction::Forward && plan.precision != Precision::Short) {
    return false;
  }
  for (int s = 0; s < slot::kSum; ++s) {
    if (!plan.has(s)) continue;
    if (fixed && !is_bias(s) && plan.operand[s].dtype != dtype) return false;
    if (s < slot::kOutput && plan.dim[0].stride[s] == 0) continue;
    const int elements = variant.width * (variant.paired && pair_containing(plan, s) >= 0 ? 2 : 1);
    if (!is_packable(plan, leading_slot(plan, s, pairing), elements, variant.width)) return false;
  }
  return true;
}

// How many threads of a block share a sum of `length` packs, of which there are `places`.
int lanes_per_sum(bool along_rows, int64_t length, int64_t places) {
  constexpr int kThreads = tuning::kSumThreads;
  constexpr int kWarp = 32;
  if (along_rows) {
    const int64_t wanted = std::max<int64_t>(length / tuning::kSumFewestPacks / 2, kWarp);
    return power_of_two_covering(std::min(length, wanted), kThreads);
  }
  const int columns = power_of_two_covering(places, tuning::kSumColumnLanes);
  return power_of_two_covering(length, kThreads / columns);
}

// One kernel launch for a plan that fits the indexer.
class MapLaunch {
 public:
  MapLaunch(const Plan& plan, const Kernels& kernels) : plan_(plan), kernels_(kernels) {
    pairing_ = kernels.biases == 2 ? pairing_of(plan) : Pairing::None;
    while (!fits(plan, kVariants[variant_], pairing_)) ++variant_;
    if (!kVariants[variant_].paired) pairing_ = Pairing::None;
    add_ports(slot::kInput, kernels.inputs);
    add_ports(slot::kBias, kernels.biases);
    add_ports(slot::kOutput, kernels.outputs);
    if (plan.sum_dim >= 0) add_ports(slot::kSum, kernels.outputs);
  }

  void run(Stream stream) const { plan_.sum_dim < 0 ? run_map(stream) : run_sum(stream); }

 private:
  [[nodiscard]] int width() const { return kVariants[variant_].width; }

  void add_ports(int first, int count) {
    for (int i = 0; i < count; ++i) slots_[ports_++] = leading_slot(plan_, first + i, pairing_);
  }

  void fill(MapArguments& args) const {
    args.swapped = pairing_ == Pairing::Swapped;
    args.precision = plan_.precision;
    args.options32 = plan_.options.as<float>();
    args.options64 = plan_.options;
    for (int p = 0; p < ports_; ++p) args.port[p] = port_of(plan_, slots_[p], width());
    fill_indexer(args.indexer, plan_, {slots_, size_t(ports_)}, width());
  }

  void run_map(Stream stream) const {
    MapArguments args{};
    fill(args);
    const int64_t packs = int64_t{tuning::kMapThreads} * map_packs(kVariants[variant_], kernels_.inputs);
    const Grid grid{ceil_div(args.indexer.count, packs), 1, tuning::kMapThreads};
    args.release_early = grid.releases_early();
    launch(kernels_.map[variant_], grid, &args, stream);
  }

  void run_sum(Stream stream) const {
    SumArguments args{};
    fill(args.map);
    args.along_rows = plan_.sum_dim == 0;
    const int pack = args.along_rows ? width() : 1;
    const Dim& summed = plan_.dim[plan_.sum_dim];
    args.length = summed.size / pack;
    args.slice_length = ceil_div(args.length, plan_.slices);
    for (int p = 0; p < ports_; ++p) {
      args.step[p] = summed.stride[slots_[p]] * (slots_[p] < slot::kSum ? pack : 1);
      args.element_stride[p] = uint32_t(plan_.dim[0].stride[slots_[p]]);
    }
    args.lanes = lanes_per_sum(args.along_rows, args.slice_length, args.map.indexer.count);
    const int places = tuning::kSumThreads / args.lanes;
    const Grid grid{ceil_div(args.map.indexer.count, places), plan_.slices, tuning::kSumThreads};
    args.map.release_early = grid.releases_early();
    launch(kernels_.sum[variant_], grid, &args, stream);
  }

  const Plan& plan_;
  const Kernels& kernels_;
  Pairing pairing_;
  int variant_ = 0;
  int slots_[slot::kCount] = {};
  int ports_ = 0;
};

class CudaEngine final : public Engine {
 public:
  void map(const Plan& plan, Stream stream) const override {
    const Kernels& kernels = plan.direction == Direction::Forward
                                 ? kernels_for<Direction::Forward>(plan.formula)
                                 : kernels_for<Direction::Backward>(plan.formula);
    const int64_t length = plan.dim[0].size;
    const bool ragged = plan.rank == 1 && plan.sum_dim < 0 && length % kWidestPack != 0;
    const Cut cut = ragged && length >= tuning::kSplitTailElements
                        ? Cut{0, length / kWidestPack * kWidestPack}
                        : needed_cut(plan);
    for_each_piece(plan, cut, [&](const Plan& piece) { MapLaunch(piece, kernels).run(stream); });
  }

  void choose_slices(Plan& plan, uint64_t candidates) const override {
    plan.sum_dim = pick_sum_dim(plan, candidates, tuning::kSumLongRow);
    // An estimate of the launch: any number of slices is right for any kernel.
    const bool along_rows = plan.sum_dim == 0;
    const int width = plan.dim[0].size % kWidestPack == 0 ? kWidestPack : 1;
    const int64_t length = plan.dim[plan.sum_dim].size / (along_rows ? width : 1);
    const int64_t places = plan.elements() / width / length;
    const int lanes = lanes_per_sum(along_rows, length, places);
    const int64_t blocks = ceil_div(places, tuning::kSumThreads / lanes);
    const int64_t steps = ceil_div(length, lanes);
    const int64_t for_traffic = ceil_div(steps, tuning::kSumPacksPerThread * (width == 1 ? 4 : 1));
    const int64_t to_fill = std::min(ceil_div(tuning::kSumBlocksToFill, blocks), steps / tuning::kSumFewestPacks);
    // A kernel counts the packs of a slice in 32 bits.
    const int64_t to_count = ceil_div(plan.dim[plan.sum_dim].size, int64_t{1} << 30);
    plan.slices = std::max(std::min(std::max(for_traffic, to_fill), tuning::kSumMostSlices), to_count);
  }

  [[nodiscard]] bool stores_whole_sums() const override { return true; }

  void total(std::span<const Total> totals, Precision precision, Stream stream) const override {
    launch_totals(totals, precision, stream);
  }
};

}  // namespace

const Engine& engine() {
  static const CudaEngine instance;
  return instance;
}

}  // namespace fusewise::cuda
