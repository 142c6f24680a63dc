// The CUDA kernels' tuning constants, measured on an H100. They decide speed alone, but for the
// last section. The widths of packs are in common/variant.h.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fusewise::cuda::tuning {

// All kernels.

// Up to here a thread's instructions set the time, not memory, so each takes one narrow pack.
constexpr int64_t kSmallElements = 1 << 16;
constexpr int kSmallPack = 4;

// A grid this small lets the next kernel start at once; a larger one would lose its SMs to it.
constexpr int64_t kLaunchDependentsBlocks = 512;

// Up to this many elements of a per-column operand are fetched before the data, which saves a round
// trip. More would cost too many registers.
constexpr int kEarlyVectorElements = 4;

// A kernel with too few loads in flight prefetches a later row. From 1 to 4 MB ahead works alike.
constexpr uint32_t rows_ahead(int64_t row_bytes) {
  constexpr int64_t kAheadBytes = 2 << 20;
  return row_bytes > kAheadBytes ? UINT32_MAX : uint32_t(kAheadBytes / row_bytes);
}

// Maps.

constexpr int kMapThreads = 128;

// Memory saturates at about 32 bytes of loads in flight for each thread.
constexpr int packs_per_thread(int pack_elements, int access_bytes, int inputs) {
  if (access_bytes == 4) return inputs == 1 || (inputs == 2 && pack_elements == 1) ? 8 : 4;
  return pack_elements == 8 && inputs > 1 ? 1 : 2;
}

// Whether an activation shares its kernel with others, which shortens the build and costs a thread
// one branch. The `act`s have their own for wide packs, and every activation has for small tensors.
constexpr bool shares_kernel(bool is_act, int pack_elements) {
  return !is_act || pack_elements <= 2;
}

// From this length on, an odd-sized dense tensor repays a second launch for its last few elements.
constexpr int64_t kSplitTailElements = 1 << 20;

// How many blocks of a map with sums an SM must hold, which limits the registers of a thread.
constexpr int sum_blocks_per_sm(bool narrow_dtype, int inputs) {
  if (!narrow_dtype) return 2;
  return inputs == 2 ? 4 : 3;
}
constexpr bool sum_prefetches(int access_bytes) { return access_bytes > 4; }

// Rows.

// How many of the leading data inputs a 16-bit row kernel prefetches. One input is too few bytes
// on their way to keep memory busy, and so are two where few blocks run because they sum columns.
constexpr int prefetched_row_inputs(int data_inputs, bool sums_columns) {
  if (data_inputs == 1) return 1;
  return sums_columns ? 2 : 0;
}

// The threads that an SM holds of a 16-bit LayerNorm. Its two rounds of sums take so long that
// about 900 must be at work, and at some widths a quarter of a block's have nothing to do.
constexpr int resuming_row_threads(int inputs) { return inputs <= 3 ? 1280 : 1024; }

// Whether blocks that take many rows in turn prefetch. Narrow rows have enough loads on their way,
// unless the formula is so large that few of its threads fit an SM.
constexpr bool prefetches_turns(int block_rows, int operands) {
  return block_rows == 1 || operands > 6;
}

// The narrowest pack of a formula's kernels. Packs of two serve only odd sizes, and for the larger
// formulas they would cost too much of the build's time.
constexpr int narrowest_row_pack(int operands, bool rotary) {
  return rotary || operands > 6 ? 4 : 2;
}

// From this width on, a result with strided rows is written densely first, and then copied.
constexpr int64_t kStagedRow = 64;

// The rows that a thread of a dense norm has in shared memory, or on their way there.
constexpr int kPipedRows = 3;
// Whether that kernel takes a LayerNorm's forward. On large tensors the general one is as fast as
// a copy, unless it has a single input and a width at which few of its threads are at work.
constexpr bool pipes_forward(int64_t rows, int64_t width, int inputs) {
  if (rows * width <= (1 << 24)) return rows * width >= (1 << 22);
  return inputs == 1 && (width % 512 != 0 || width > 6144);
}
// The rows of one block. Short blocks let the faster SMs take more of the work.
constexpr int kMostForwardTurns = 16;

// Planes.

// That an SM must hold, which limits the registers of a thread.
constexpr int plane_blocks(int inputs, bool is_double) {
  if (is_double) return 2;
  return inputs <= 4 ? 6 : 4;
}
// That a block takes, of so many. It takes more only while enough blocks are left.
constexpr int64_t stored_squares(int64_t all) { return std::clamp<int64_t>(all / 2048, 1, 4); }
// Of a transposed map. With less, most of a square would be empty.
constexpr int64_t kNarrowestPlane = 16;

// How many packs of an input a thread of dense planes has in shared memory, or on their way there.
constexpr int kPlaneStages = 4;
// How many packs of a result one thread stores.
constexpr int stored_packs(int64_t elements) { return elements < (1 << 23) ? 4 : 8; }
// The lanes that then lie side by side over so many packs. Fewer leave none idle in a short row.
constexpr int storing_lanes(int64_t packs) {
  if (packs % 32 == 0 || packs > 256) return 32;
  return packs % 16 == 0 ? 16 : 8;
}

// Quantising.

constexpr int kQuantThreads = 128;
constexpr int quant_shares(int inputs, bool fast_path) { return inputs == 1 || fast_path ? 2 : 1; }
// With a given scale the lanes of a team share nothing, and fewer waste less at the end of a row.
constexpr int given_scale_lanes(int pack_elements) { return pack_elements >= 4 ? 16 : 32; }

constexpr int kFragmentRows = 4;  // Of a MultiRowFragment.
// With fewer rows, the partly filled last fragments would waste too much.
constexpr int kFewestFragmentedRows = 4 * kFragmentRows;

// For a scale by row: a block's usual threads, few enough that an SM holds several rows and some
// always load; and the elements for each thread from which a block grows.
constexpr int kQuantRowThreads = 256;
constexpr int quant_row_elements(bool fast_path) { return fast_path ? 32 : 56; }
// A block of 1,024 threads leaves each 64 registers. That is enough only for wide packs of one
// dtype, or of a gate, whose threads hold a single share.
constexpr int most_quant_row_threads(int pack_elements, bool narrow_dtype, int inputs) {
  return pack_elements > 2 && (narrow_dtype || inputs == 2) ? 1024 : 512;
}

// A few rows longer than this find their scales by group first, in a pass of its own.
constexpr int64_t kLongestQuantRow = 1 << 17;
constexpr int64_t kFewQuantRows = 32;

// The operands of FP8 products.

// Of a gate's block. One that takes more shared memory has fewer others beside it.
constexpr int kMostFp8GateThreads = 512;
constexpr int fp8_gate_threads(size_t shared_bytes) {
  return shared_bytes <= (32 << 10) ? 256 : kMostFp8GateThreads;
}

constexpr int kTransposeWarpsAcross = 2;
constexpr int kTransposeWarpsDown = 2;
// That an SM must hold, which limits the registers of a thread.
constexpr int kTransposeBlocks = 5;

// Mixture of experts.

constexpr int kWeightedSumThreads = 128;

// From here on, bisecting for the groups that stay is faster than comparing every pair.
constexpr int kManyGroups = 64;

// The warps of a block. Each takes one token, and needs `shared_bytes`.
constexpr int router_warps(uint32_t shared_bytes) { return shared_bytes <= (8 << 10) ? 4 : 1; }

constexpr int kSortThreads = 1024;
constexpr int kSortLoads = 8;  // That a thread waits for at once.

// The loss.

constexpr int kLossBlocksPerSm = 2;  // Of the largest, which limits the registers of a thread.

// The gate in a matrix product.

constexpr int kGemmRows = 128;  // Of a tile.
constexpr int kGemmColumns = 192;
constexpr int kGemmDepth = 64;
constexpr int kGemmCluster = 2;  // Tiles above each other, which load their weights together.
constexpr int kGemmStages = 5;   // All that fit beside the epilogue's band.
constexpr int kGemmSwizzle = 2;  // Clusters that walk along the rows together, to share in L2.
constexpr int kGemmWave = 132;   // Tiles that run at once.

// What a gate adds to the time of a product, as the depth that would take as long.
struct GateCost {
  int separate;
  int in_epilogue;
};

// Forward and backward, for a gated unit and for an activation with a bias.
constexpr GateCost kGateCosts[2][2] = {{{680, 300}, {1850, 900}}, {{450, 300}, {1180, 850}}};
constexpr int kLeastGemmDepth = 256;
// With `rounds_steps` the epilogue is several times slower, and needs this much to hide behind.
constexpr int kLeastDepthToRound[2] = {4096, 8192};

// Unlike cuBLAS, our kernel has one size of tile, and so pays for padding and for a part of a wave.
constexpr bool gates_in_product(bool backward, bool biased, bool rounds_steps, int64_t rows,
                                int64_t columns, int64_t depth) {
  if (depth < (rounds_steps ? kLeastDepthToRound[backward] : kLeastGemmDepth)) return false;
  const auto groups = [](int64_t size, int group) { return (size + group - 1) / group; };
  const int64_t tiles = groups(rows, kGemmRows * kGemmCluster * kGemmSwizzle) * kGemmCluster *
                        groups(columns, kGemmColumns * kGemmSwizzle) * kGemmSwizzle * kGemmSwizzle;
  const double waves = double(groups(tiles, kGemmWave)) + 0.25;  // Nothing hides the last epilogue.
  const GateCost cost = kGateCosts[biased][backward];
  return waves * kGemmWave * kGemmRows * kGemmColumns * double(depth + cost.in_epilogue) <=
         double(rows * columns) * double(depth + cost.separate);
}

// The rest also fix the order of a sum, and so the last bits of results.

// The gradients of broadcast inputs.
constexpr int kSumThreads = 256;
// Narrower blocks spread a small sum over more SMs.
constexpr int sum_block_columns(int64_t elements) { return elements <= (1 << 22) ? 64 : 128; }
// The bytes of an input that a thread adds up. More leave the last blocks running alone; fewer
// spend more on adding the threads' sums together.
constexpr int64_t kSumBytes = 128;
constexpr int64_t kSumFewestPacks = 4;  // For a thread, when more slices would fill the chip.
constexpr int64_t kSumBlocksToFill = 512;
constexpr int64_t kSumThreadsToFill = kSumBlocksToFill * kSumThreads / 2;
constexpr int64_t kSumMostSlices = 2048;
constexpr int64_t kSumLongRow = 512;  // Elements from which adding along a row is the better way.

constexpr int sum_packs(int access_bytes, bool narrow_dtype) {
  if (access_bytes == 4) return 4;
  return narrow_dtype ? 1 : 2;
}

// Products of a few rows.

// On an SM, for so many groups of 8 rows. Two groups need the registers of two blocks.
constexpr int few_rows_blocks(int groups) { return 2 / groups; }
// Whether they beat cuBLAS (benchmarks/decoding.py), which takes longer to start and then is
// faster.
constexpr bool multiplies_few_rows(int64_t rows, int64_t weight_bytes) {
  return weight_bytes <= (rows <= 2 ? 256 : 16) * (int64_t{1} << 20);
}
// Every block makes the whole norm, which pays only while it is small.
constexpr bool normalizes_few_rows(int64_t rows, int64_t depth) {
  return rows <= 2 && depth <= 8192;
}

// The second pass of a sum.
constexpr int kReducePartialsThreads = 256;
constexpr int kReducePartialsLoads = 8;    // That a thread waits for at once.
constexpr int kReducePartialsColumns = 8;  // The fewest of a block: one 32-byte sector.

// A row's sums.
constexpr int kRowShares = 2;              // Of eight elements, for each thread.
constexpr int64_t kLongestHeldRow = 8192;  // A longer one is read again, from cache.
constexpr int kLongRowThreads = 512;
// Several blocks share a longer row, in segments, and so need two launches.
constexpr int64_t kLongestWholeRow = 32768;
constexpr int64_t kRowSegment = 16384;
constexpr int64_t kMostRowSegments = 4096;  // Beyond that, each is a multiple of kRowSegment.

// A row formula's column sums.
constexpr int kNarrowRowThreads = 128;  // Of a block that takes several rows.
// The threads that an SM holds of such a kernel. Its blocks all run at once, over many rows each.
// The 16-bit kernels with two outputs fit the registers that two rows of 5,120 leave them.
constexpr int column_sum_threads(bool narrow_dtype, int outputs) {
  return narrow_dtype && outputs <= 2 ? 640 : 512;
}

// The sums of planes. The number of samples has no say, so that it changes no sample's bits.
constexpr int64_t summed_squares(int64_t of_a_sample) {
  return std::clamp<int64_t>(of_a_sample / 1024, 2, 16);
}
constexpr int kDensePlaneThreads = 128;
// Of a team. A gradient's sums take long, and so gain from the more blocks that narrow teams make.
constexpr int lanes_across_sums(int64_t packs, int inputs) {
  return inputs == 1 && packs % 16 == 0 ? 16 : 8;
}
// Each should have eight packs to add.
constexpr int lanes_along_sums(int64_t packs) {
  if (packs >= 128) return 16;
  return packs >= 64 ? 8 : 4;
}
constexpr int kMostGroupThreads = 1024;

// The sums of the loss. A thread loads 64 bytes in each turn.
constexpr int kMostLossThreads = 512;
constexpr int64_t kLossThreadElements = 64;  // The most, until a row has the most threads.
constexpr int loss_packs(int element_bytes) { return 8 / element_bytes; }

// Attention while decoding. Joining the results of blocks costs as much as so many keys.
constexpr int kFewestKeysOfABlock = 256;
constexpr int64_t kMostAttentionSplits = 32;
// Over all queries. Up to here each has blocks of its own.
constexpr int64_t kMostKeysOfSingleQueries = 1 << 16;

constexpr int kWeightedSumTerms = 8;  // Loaded at once, and added up as one run.

}  // namespace fusewise::cuda::tuning
