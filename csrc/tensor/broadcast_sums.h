// Runs a map whose outputs are added up: the gradients of broadcast inputs.
#pragma once

#include "tensor/device_context.h"

namespace fusewise::ops {

// A dense tensor that some of a plan's sum slots point into.
struct BroadcastSum {
  Tensor tensor;
  unsigned slots;  // A bit for each.
};

// Runs a plan whose sum slots have stride 0 along the dimensions to add up, the same for all.
void map_with_sums(const DeviceContext& context, Plan& plan, c10::ArrayRef<BroadcastSum> sums);

}  // namespace fusewise::ops
