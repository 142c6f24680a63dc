// The dtypes that the engines know.
#pragma once

#include <cstdint>

namespace fusewise {

// The first four are those that every op takes.
enum class DType { Float32, Float16, BFloat16, Float64, Int32, Int64, Int8, E4M3, E5M2 };

// In bytes. A table in one constant, since device code calls this with run-time dtypes.
constexpr int size_of(DType dtype) {
  constexpr uint64_t kSizes = 0x111848224;  // A hexadecimal digit for each, from the right.
  return int(kSizes >> (4 * int(dtype)) & 0xf);
}

constexpr bool is_quantised(DType dtype) { return dtype >= DType::Int8; }

// The largest magnitude that a quantised dtype stores.
constexpr float largest_of(DType dtype) {
  if (dtype == DType::Int8) return 127;
  return dtype == DType::E4M3 ? 448 : 57344;
}

}  // namespace fusewise
