// The forms in which each formula is compiled.
#pragma once

#include <cstdint>

#include "cuda/tuning.h"
#include "engine/plan.h"

namespace fusewise::cuda {

// The dtypes a kernel's operands may have. Any32 and Any64 look at each one at run time, and
// compute in float32 and float64.
enum class Storage : uint8_t { BFloat16, Float16, Any32, Any64 };

struct Variant {
  Storage storage;
  int width;  // Elements in a pack: as many as make the widest access 16 bytes, or 1 for any strides.
  bool paired;  // The first two inputs are interleaved, and load as one.
};

// In order of preference.
constexpr Variant kVariants[] = {
    {Storage::BFloat16, 8, false}, {Storage::Float16, 8, false}, {Storage::Any32, 4, false},
    {Storage::BFloat16, 4, true},  {Storage::Float16, 4, true},  {Storage::Any32, 2, true},
    {Storage::Any32, 1, false},    {Storage::Any64, 1, false},
};
constexpr int kWidestPack = 8;
constexpr int kVariantCount = sizeof(kVariants) / sizeof(Variant);

constexpr int map_packs(Variant variant, int inputs) {
  return variant.storage == Storage::Any64 ? 1 : tuning::packs_per_thread(variant.width, inputs);
}

// The kernels of one formula and direction; null where there is none.
struct Kernels {
  int inputs;
  int biases;
  int outputs;
  const void* map[kVariantCount];
  const void* sum[kVariantCount];
};

template <Family kFamily, Direction kDirection>
const Kernels& kernels_of(int row);

}  // namespace fusewise::cuda
