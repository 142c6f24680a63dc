// The numbers that decide speed and nothing else. Measured on an H100.
#pragma once

#include <cstdint>

namespace fusewise::cuda::tuning {

constexpr int kMapThreads = 128;

// Memory saturates at about 32 bytes of loads in flight for each thread.
constexpr int packs_per_thread(int pack_elements, int inputs) {
  if (pack_elements == 1) return inputs <= 2 ? 8 : 4;
  if (pack_elements == 8) return inputs == 1 ? 2 : 1;
  return 2;
}

// From this length on, an odd-sized dense tensor repays a second launch for its last few elements.
constexpr int64_t kSplitTailElements = 1 << 20;

// A grid this small lets the next kernel start at once; a larger one would lose its SMs to it.
constexpr int64_t kEarlyReleaseBlocks = 512;

constexpr int kSumThreads = 256;
constexpr int kSumColumnLanes = 32;  // 512 bytes of a row for each warp.
constexpr int64_t kSumPacksPerThread = 16;  // Keeps the partial sums near 2% of the traffic.
constexpr int64_t kSumFewestPacks = 4;  // Of a thread, when more slices would fill the chip.
constexpr int64_t kSumBlocksToFill = 512;
constexpr int64_t kSumMostSlices = 2048;
constexpr int64_t kSumLongRow = 512;  // Elements from which adding along a row is the better way.

constexpr int sum_packs(int pack_elements, int inputs) {
  if (pack_elements == 1) return 4;
  return pack_elements == 8 && inputs == 3 ? 1 : 2;
}

constexpr int kTotalThreads = 256;

}  // namespace fusewise::cuda::tuning
