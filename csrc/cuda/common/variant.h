// The forms in which each formula is compiled.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "cuda/tuning.h"
#include "engine/plan.h"

namespace fusewise::cuda {

// The dtypes a kernel's operands may have. Any32 and Any64 look at each one at run time, and
// compute in float32 and float64.
enum class Storage : uint8_t { BFloat16, Float16, Any32, Any64 };

struct Variant {
  Storage storage;
  int width;    // Elements in a pack; 1 takes any strides.
  bool paired;  // The first two inputs are interleaved, and load as one.
};

// In order of preference.
// clang-format off
constexpr Variant kVariants[] = {
    {Storage::BFloat16, 8, false}, {Storage::Float16, 8, false},
    {Storage::BFloat16, 4, true},  {Storage::Float16, 4, true},
    {Storage::BFloat16, 2, false}, {Storage::Float16, 2, false},
    {Storage::Any32, 4, false},    {Storage::Any32, 2, true},
    {Storage::Any32, 1, false},    {Storage::Any64, 1, false},
};
// clang-format on
constexpr int kWidestPack = 8;
constexpr int kVariantCount = sizeof(kVariants) / sizeof(Variant);

constexpr bool is_fixed(Storage storage) {
  return storage == Storage::BFloat16 || storage == Storage::Float16;
}

// Only for a storage that is fixed.
constexpr DType dtype_of(Storage storage) {
  return storage == Storage::BFloat16 ? DType::BFloat16 : DType::Float16;
}

// For a bias or a weight, which may be float32 beside 16-bit data.
constexpr Storage any_dtype(Storage storage) {
  return storage == Storage::Any64 ? storage : Storage::Any32;
}

// The most bytes that one load of an input moves.
constexpr int access_bytes(Variant variant) {
  return variant.width * (is_fixed(variant.storage) ? 2 : 4) * (variant.paired ? 2 : 1);
}

// Whether it has a forward kernel of one pack to a thread, for small tensors.
constexpr bool has_small(Variant variant) {
  return variant.width > 1 && variant.width <= tuning::kSmallPack;
}

using ByVariant = std::array<const void*, kVariantCount>;

// kernel_of(variant as a constant) for each variant; for the paired ones only with kPairs.
template <bool kPairs = false, class KernelOf>
ByVariant by_variant(KernelOf kernel_of) {
  ByVariant kernels{};
  const auto add = [&]<int kVariant>(std::integral_constant<int, kVariant> variant) {
    if constexpr (kPairs || !kVariants[kVariant].paired) {
      kernels[kVariant] = reinterpret_cast<const void*>(kernel_of(variant));
    }
  };
  [&]<int... kVariant>(std::integer_sequence<int, kVariant...>) {
    (add(std::integral_constant<int, kVariant>{}), ...);
  }(std::make_integer_sequence<int, kVariantCount>{});
  return kernels;
}

}  // namespace fusewise::cuda
