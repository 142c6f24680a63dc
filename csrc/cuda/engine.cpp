// The CUDA engine. Its parts live beside their kernels.
#include "cuda/engine.h"

namespace fusewise::cuda {
namespace {

class CudaEngine final : public Engine {
 public:
  void map(const Plan& plan, Stream stream) const override { launch_map(plan, stream); }

  [[nodiscard]] bool sums_in_kernel(const Plan&) const override { return true; }

  void choose_slices(Plan& plan, uint64_t candidates) const override {
    choose_sum_slices(plan, candidates);
  }

  [[nodiscard]] bool stores_whole_sums() const override { return true; }

  void reduce_partials(std::span<const PartialSums> partial_sums, Precision precision,
                       Stream stream) const override {
    launch_reduce_partials(partial_sums, precision, stream);
  }

  [[nodiscard]] int64_t row_slices(const RowPlan& plan) const override {
    return count_row_slices(plan);
  }
  [[nodiscard]] int64_t row_scratch_bytes(const RowPlan& plan) const override {
    return count_row_scratch_bytes(plan);
  }
  void rows(const RowPlan& plan, Stream stream) const override { launch_rows(plan, stream); }
  [[nodiscard]] int64_t plane_slice(const PlanePlan& plan) const override {
    return choose_plane_slice(plan);
  }
  void planes(const PlanePlan& plan, Stream stream) const override { launch_planes(plan, stream); }
  void groups(const GroupPlan& plan, Stream stream) const override { launch_groups(plan, stream); }
  void quantise(const QuantPlan& plan, Stream stream) const override {
    launch_quantise(plan, stream);
  }
  void weighted_sum(const WeightedSumPlan& plan, Stream stream) const override {
    launch_weighted_sum(plan, stream);
  }
  void route(const RouterPlan& plan, Stream stream) const override { launch_router(plan, stream); }
  void loss(const LossPlan& plan, Stream stream) const override { launch_loss(plan, stream); }
  void sort_by_expert(const ExpertSortPlan& plan, Stream stream) const override {
    launch_sort_by_expert(plan, stream);
  }
};

}  // namespace

const Engine& engine() {
  static const CudaEngine instance;
  return instance;
}

}  // namespace fusewise::cuda
