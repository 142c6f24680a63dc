// Loads and stores for a loop whose operands are all dense, and of one dtype.
#pragma once

#include "cpu/simd/lanes.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <DType kType>
struct DenseAccess {
  static FUSEWISE_INLINE Vec load(const char* from) { return FloatLanes::load(from, kType, 0); }

  template <bool kRounds>
  static FUSEWISE_INLINE void store(char* to, Vec x) {
    FloatLanes::store(to, kType, 0, x);
  }
};

// The lanes may lie in any order, so the even elements go to one register and the odd ones to the
// other, which takes no shuffles.
template <>
struct DenseAccess<DType::BFloat16> {
  using Halves = uint16_t __attribute__((vector_size(FUSEWISE_REGISTER_BYTES)));

  static FUSEWISE_INLINE Vec load(const char* from) {
    Words pairs;
    std::memcpy(&pairs, from, sizeof(pairs));
    return {Floats(pairs << 16), Floats(pairs & 0xffff0000)};
  }

  // To nearest even. A NaN that came from bfloat16 inputs has no low bits to carry into its sign.
  template <bool kRounds>
  static FUSEWISE_INLINE void store(char* to, Vec x) {
    const auto [even, odd] = to_bits(x);
    auto kept = Halves(even >> 16 | (odd & 0xffff0000));
    if constexpr (kRounds) {
      const auto dropped = Halves((even & 0xffff) | odd << 16);
      kept = (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
    }
    std::memcpy(to, &kept, sizeof(kept));
  }
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
