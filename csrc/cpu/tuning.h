// The CPU kernels' tuning constants.
#pragma once

#include <cstdint>

namespace fusewise::cpu::tuning {

// These decide speed alone.

// Below this, waking another thread costs more than it saves.
constexpr int64_t kThreadElements = 32768;
constexpr int64_t kBlockElements = 16384;
constexpr int64_t kRouterElementCost = 8;  // Where an activation's element costs 1.

// The buffers of a quantising pipeline fit the first-level cache.
constexpr int64_t kStagedElements = 4096;
constexpr int64_t kReducePartialsColumns = 256;

// How far ahead a loop prefetches.
constexpr int kMapAheadBytes = 1024;
constexpr int kWeightedSumAheadBytes = 512;

// These also fix the order of a sum, and so the last bits of results.

// A block's sums stay in the first-level cache, and each adds few enough terms for float32.
constexpr int64_t kSumColumns = 4096;
constexpr int64_t kSumRows = 64;
// A row shorter than this wastes most of a vector.
constexpr int64_t kShortRow = 8;
// Up to this width, the row engine gives each lane a row of its own.
constexpr int kNarrowRow = 12;
// A lane adds this many of a row's terms in float32. Those sums are added in float64.
constexpr int64_t kRowRunVectors = 32;
// multi_add sums its terms in runs of this many, which keeps a long sum accurate.
constexpr int64_t kWeightedSumRun = 16;

}  // namespace fusewise::cpu::tuning
