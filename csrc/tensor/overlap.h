// Whether strided tensors share memory. Exact, so that two chunks of one tensor count as apart.
#pragma once

#include <cstdint>
#include <span>

namespace fusewise::ops {

struct Footprint {
  uintptr_t address;
  int64_t element_bytes;
  std::span<const int64_t> sizes;  // None is zero.
  std::span<const int64_t> strides;
};

// Both answer yes where the strides are too entangled to tell.
bool overlaps_itself(const Footprint& tensor);
bool overlap(const Footprint& a, const Footprint& b);

// Whether every element of one is the element at the same index of the other.
bool coincide(const Footprint& a, const Footprint& b);

}  // namespace fusewise::ops
