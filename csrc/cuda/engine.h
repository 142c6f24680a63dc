#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace fusewise::cuda {

const Engine& engine();

// Of the build, such as "13.0" and {"sm_90"}.
std::string toolkit_version();
std::vector<std::string> architectures();

// Whether kernels may overlap with their neighbours in a stream (common/pdl.cuh).
void allow_pdl(bool allowed);

// The engine's parts that live beside their kernels.
void launch_map(const Plan& plan, Stream stream);
void choose_sum_slices(Plan& plan, uint64_t candidates);
void launch_reduce_partials(std::span<const PartialSums> partial_sums, Precision precision,
                            Stream stream);
int64_t count_row_slices(const RowPlan& plan);
int64_t count_row_scratch_bytes(const RowPlan& plan);
void launch_rows(const RowPlan& plan, Stream stream);
int64_t choose_plane_slice(const PlanePlan& plan);
void launch_planes(const PlanePlan& plan, Stream stream);
bool launch_dense_planes(const PlanePlan& plan, Stream stream);  // False if it takes no such plan.
void launch_groups(const GroupPlan& plan, Stream stream);
void launch_quantise(const QuantPlan& plan, Stream stream);
void launch_weighted_sum(const WeightedSumPlan& plan, Stream stream);
void launch_router(const RouterPlan& plan, Stream stream);
void launch_sort_by_expert(const ExpertSortPlan& plan, Stream stream);
void launch_loss(const LossPlan& plan, Stream stream);

}  // namespace fusewise::cuda
