// Makes the factors of a dropout inside a kernel.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/dropout/draw.h"

namespace fusewise::cuda {

// Philox4x32-10, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
FUSEWISE_INLINE uint4 philox(uint64_t seed, uint64_t counter, uint32_t sequence) {
  uint4 words{uint32_t(counter), uint32_t(counter >> 32), sequence, 0};
  FUSEWISE_UNROLL(round, 10) {
    const uint64_t a = uint64_t{0xD2511F53} * words.x, b = uint64_t{0xCD9E8D57} * words.z;
    words = {uint32_t(b >> 32) ^ words.y ^ (uint32_t(seed) + round * 0x9E3779B9U), uint32_t(b),
             uint32_t(a >> 32) ^ words.w ^ (uint32_t(seed >> 32) + round * 0xBB67AE85U),
             uint32_t(a)};
  }
  return words;
}

// Those of kCount elements from number `first` on, which is a multiple of kCount or of 4.
template <int kCount, class S>
FUSEWISE_INLINE void draw_keeps(const Draw& draw, uint32_t first, S* keeps) {
  FUSEWISE_UNROLL(q, (kCount + 3) / 4) {
    const uint32_t quad = first / 4 + q, pack = quad >> draw.pack_shift;
    const uint32_t turn = divide(pack, draw.threads);
    const uint32_t call = (turn << draw.pack_shift) + (quad - (pack << draw.pack_shift));
    const uint4 words = philox(draw.seed, draw.offset / 4 + call, pack - turn * draw.threads.value);
    FUSEWISE_UNROLL(i, kCount < 4 ? kCount : 4) {
      const uint32_t place = kCount < 4 ? first % 4 + i : i;
      const uint32_t word =
          place < 2 ? (place == 0 ? words.x : words.y) : (place == 2 ? words.z : words.w);
      keeps[4 * q + i] = word < draw.threshold ? S(draw.scale) : S(0);
    }
  }
}

}  // namespace fusewise::cuda
