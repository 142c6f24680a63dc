// The gradients of broadcast inputs: partial sums in scratch memory, and a second pass over those.
#pragma once

#include "ops/target.h"

namespace fusewise::ops {

// A dense tensor that some of a plan's sum slots point into.
struct SumTarget {
  Tensor tensor;
  unsigned slots;  // A bit for each.
};

// Runs a plan whose sum slots have stride 0 along the dimensions to add up, the same for all.
void map_with_sums(const Target& target, Plan& plan, c10::ArrayRef<SumTarget> sums);

}  // namespace fusewise::ops
