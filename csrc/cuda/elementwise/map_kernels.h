// What the map kernels (map.cuh) and their launcher agree on.
#pragma once

#include "cuda/common/arguments.h"
#include "cuda/common/variant.h"
#include "engine/engine.h"

namespace fusewise::cuda {

constexpr int map_axes(int pack_elements) { return pack_elements == 1 ? kAllAxes : kUsualAxes; }

// The offset calculator leaves out the summed dimension, along which a thread walks in packs.
template <int kOperands, int kAxes>
struct SumArguments {
  KernelArguments<kOperands, kAxes> map;
  int64_t length;
  int64_t slice_length;
  int64_t step[kOperands];  // For a sum, from one slice to the next.
  uint32_t element_stride[kOperands];

  int lanes;  // Threads of a block that share a sum.
  bool along_rows;
};

constexpr int map_packs(Variant variant, int inputs) {
  if (variant.storage == Storage::Any64) return 1;
  return tuning::packs_per_thread(variant.width, access_bytes(variant), inputs);
}

constexpr int sum_packs(Variant variant) {
  if (variant.storage == Storage::Any64) return 1;
  return tuning::sum_packs(access_bytes(variant), is_fixed(variant.storage));
}

// The kernels of one formula and direction; null where there is none.
struct Kernels {
  int inputs;
  int biases;
  int outputs;
  ByVariant map;
  ByVariant small;
  ByVariant sum;
};

// False if the plan is none for the kernels of special_maps.cu.
bool launch_special_map(const Plan& plan, Stream stream);

template <Family kFamily, Direction kDirection>
const Kernels& kernels_of(int row);

}  // namespace fusewise::cuda
