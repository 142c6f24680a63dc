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
constexpr int kSumColumnLanes = 32;         // 512 bytes of a row for each warp.
constexpr int64_t kSumPacksPerThread = 16;  // Keeps the partial sums near 2% of the traffic.
constexpr int64_t kSumFewestPacks = 4;      // Of a thread, when more slices would fill the chip.
constexpr int64_t kSumBlocksToFill = 512;
constexpr int64_t kSumMostSlices = 2048;
constexpr int64_t kSumLongRow = 512;  // Elements from which adding along a row is the better way.

constexpr int sum_packs(int pack_elements, int inputs) {
  if (pack_elements == 1) return 4;
  return pack_elements == 8 && inputs == 3 ? 1 : 2;
}

constexpr int kTotalThreads = 256;

// These three fix the order of a row's sum, and so the last bit of results. A share is eight
// elements; a gradient needs twice the registers for each.
constexpr int row_shares(bool backward) { return backward ? 1 : 2; }
constexpr int64_t kLongestHeldRow = 8192;  // A longer one is read again, from cache.
constexpr int kLongRowThreads = 512;

constexpr int kNarrowRowThreads = 128;             // Of a block that takes several rows.
constexpr int64_t kRowThreadsToFill = 132 * 1024;  // Each keeps its columns' sums over many rows.

constexpr int kQuantThreads = 128;
constexpr int quant_shares(int inputs) { return inputs == 1 ? 2 : 1; }
constexpr int kQuantRowThreads = 256;  // Several rows to an SM, so that some always load.
constexpr int kQuantRowElementsPerThread = 56;
constexpr int64_t kQuantFewRows = 132;  // Up to here each row has an SM, and takes all its threads.

constexpr int kWeightedSumThreads = 128;
constexpr int kWeightedSumTerms = 8;  // Loaded at once.

constexpr int kRouterWarps = 2;  // Of a block; each takes one token.

}  // namespace fusewise::cuda::tuning
