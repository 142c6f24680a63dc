// A stable counting sort.
#include <numeric>
#include <vector>

#include "cpu/engine.h"

namespace fusewise::cpu {

void run_sort_by_expert(const ExpertSortPlan& plan) {
  const auto key_at = [&](int64_t pair) {
    return uint64_t(plan.indices[pair]) < uint64_t(plan.experts) ? plan.indices[pair]
                                                                 : plan.experts;
  };
  std::vector<int32_t> next(plan.experts + 1);
  for (int64_t pair = 0; pair < plan.count; ++pair) ++next[key_at(pair)];
  std::inclusive_scan(next.begin(), next.end() - 1, plan.ends);
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int64_t pair = 0; pair < plan.count; ++pair) {
    const int64_t place = next[key_at(pair)]++;
    plan.places[pair] = key_at(pair) < plan.experts ? place : -1;
    plan.pairs[place] = pair;
    plan.tokens[place] = pair / plan.per_token;
  }
}

}  // namespace fusewise::cpu
