// The numbers that decide speed and nothing else. Measured on an H100.
#pragma once

#include <cstdint>

namespace fusewise::cuda::tuning {

constexpr int kMapThreads = 128;

// Memory saturates at about 32 bytes of loads in flight for each thread.
constexpr int packs_per_thread(int pack_elements, int access_bytes, int inputs) {
  if (access_bytes == 4) return inputs == 1 || (inputs == 2 && pack_elements == 1) ? 8 : 4;
  return pack_elements == 8 && inputs > 1 ? 1 : 2;
}

// Up to here a thread's instructions set the time, not memory, so each takes few elements.
constexpr int64_t kSmallElements = 1 << 16;

// From this length on, an odd-sized dense tensor repays a second launch for its last few elements.
constexpr int64_t kSplitTailElements = 1 << 20;

// A grid this small lets the next kernel start at once; a larger one would lose its SMs to it.
constexpr int64_t kLaunchDependentsBlocks = 512;

constexpr int kSumThreads = 256;
// Narrower blocks spread a small sum over more SMs.
constexpr int sum_block_columns(int64_t elements) { return elements <= (1 << 22) ? 64 : 128; }
// Of an input, for each thread. More leave the last blocks running alone; fewer spend more on
// adding the threads' sums together.
constexpr int64_t kSumBytes = 128;
constexpr int64_t kSumFewestPacks = 4;  // Of a thread, when more slices would fill the chip.
constexpr int64_t kSumBlocksToFill = 512;
constexpr int64_t kSumMostSlices = 2048;
constexpr int64_t kSumLongRow = 512;  // Elements from which adding along a row is the better way.

constexpr int sum_packs(int access_bytes, bool narrow_dtype) {
  if (access_bytes == 4) return 4;
  return narrow_dtype ? 1 : 2;
}

constexpr int kReducePartialsThreads = 256;

// These three fix the order of a row's sum, and so the last bit of results.
constexpr int kRowShares = 2;              // Of eight elements, for each thread.
constexpr int64_t kLongestHeldRow = 8192;  // A longer one is read again, from cache.
constexpr int kLongRowThreads = 512;

constexpr int kNarrowRowThreads = 128;  // Of a block that takes several rows.
// What an SM holds of the kernel that sums columns. Its blocks all run at once, over many rows
// each. The 16-bit kernels fit the registers that two rows of 5,120 leave them.
constexpr int column_sum_threads(bool narrow_dtype) { return narrow_dtype ? 640 : 512; }

// A kernel with too few loads in flight prefetches a later row. From 1 to 4 MB ahead works alike.
constexpr uint32_t rows_ahead(int64_t row_bytes) {
  constexpr int64_t kAheadBytes = 2 << 20;
  return row_bytes > kAheadBytes ? UINT32_MAX : uint32_t(kAheadBytes / row_bytes);
}

constexpr int kQuantThreads = 128;
constexpr int quant_shares(int inputs, bool fast_path) { return inputs == 1 || fast_path ? 2 : 1; }
constexpr int kFragmentRows = 4;
constexpr int kQuantRowThreads = 256;  // Several rows to an SM, so that some always load.
constexpr int quant_row_elements(bool fast_path) {
  return fast_path ? 32 : 56;
}  // For each thread.

constexpr int kWeightedSumThreads = 128;
constexpr int kWeightedSumTerms = 8;  // Loaded at once.

// Of a block. Each takes one token, and needs `shared_bytes`.
constexpr int router_warps(uint32_t shared_bytes) { return shared_bytes <= (8 << 10) ? 4 : 1; }

}  // namespace fusewise::cuda::tuning
