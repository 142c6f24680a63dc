#pragma once

#include <cstdint>
#include <functional>

#include "engine/engine.h"

namespace fusewise::cpu {

const Engine& engine();

// The engine's parts that have files of their own.
void run_narrow_map(const Plan& plan);
int64_t plane_slice_of(const PlanePlan& plan);
void run_planes(const PlanePlan& plan);
void run_groups(const GroupPlan& plan);
void run_quantise(const QuantPlan& plan);
void run_router(const RouterPlan& plan);
void run_sort_by_expert(const ExpertSortPlan& plan);

// Calls body(begin, end) on torch's threads, for ranges of at least `grain` that cover [0, count).
// The ops define it, so that the kernels need no torch header.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace fusewise::cpu
