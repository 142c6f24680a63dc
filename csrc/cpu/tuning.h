// The CPU kernels' tuning constants.
#pragma once

#include <cstdint>

namespace fusewise::cpu::tuning {

// These decide speed alone.

// Below this, waking another thread costs more than it saves.
constexpr int64_t kThreadElements = 32768;
constexpr int64_t kBlockElements = 16384;
constexpr int64_t kRouterElementCost = 8;  // Where an activation's element costs 1.

constexpr int64_t kThreadGroupParts = 1024;  // Of GroupNorm's sums.

// The buffers of a quantising pipeline fit the first-level cache.
constexpr int64_t kStagedElements = 4096;
constexpr int64_t kReducePartialsColumns = 256;

// A map whose rows are shorter than this, and not whole vectors, runs tiles of many rows as one.
constexpr int64_t kNarrowMapRow = 128;
constexpr int64_t kWidestVector = 32;
constexpr int64_t kNarrowMapTile = 2048;
// From this width on, a value for each row is copied there in whole vectors.
constexpr int64_t kShortestSpreadRow = 4;

// A block of a transposed tensor has rows enough to use whole cache lines, unless that takes too
// much memory. It is copied a few columns at a time, which fit one set of the first-level cache.
constexpr int64_t kTransposedRows = 32;
constexpr int64_t kTransposedElements = 1 << 19;
constexpr int64_t kTransposedColumns = 8;

// From here on, a router bisects for the groups that stay, and sorts for the experts.
constexpr int kManyGroups = 32;
constexpr int kManyChosen = 32;

// How far ahead a loop prefetches.
constexpr int kMapAheadBytes = 1024;
constexpr int kWeightedSumAheadBytes = 512;

// These also fix the order of a sum, and so the last bits of results.

// A block's sums stay in the first-level cache, and each adds few enough terms for float32.
constexpr int64_t kSumColumns = 4096;
constexpr int64_t kSumRows = 64;
// A map leaves the sums of shorter rows to ATen.
constexpr int64_t kShortestSummedRow = 32;
// Up to these widths, the row engine and the loss give each lane a row of its own.
constexpr int kNarrowRow = 12;
constexpr int kNarrowLossRow = 32;
// A lane adds this many of a row's terms in float32. Those sums are added in float64.
constexpr int64_t kRowRunVectors = 32;
// A block of a plane, which is copied whole if an operand is transposed. Where it is not and its
// columns have no sums, it is as large but wider.
constexpr int64_t kPlaneColumns = 128;
constexpr int64_t kPlaneRows = 128;
constexpr int64_t kLongPlaneRow = 2048;
// multi_add sums its terms in runs of this many.
constexpr int64_t kWeightedSumRun = 16;

}  // namespace fusewise::cpu::tuning
