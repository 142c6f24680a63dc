// The map kernel, the map kernel with sums, and the table of their instantiations.
#pragma once

#include "cuda/stages.cuh"

#include "cuda/launch.h"
#include "cuda/reduce.cuh"
#include "math/table.h"

namespace fusewise::cuda {

// A flat grid over all packs, so that one row fills the chip as well as many do.
template <class Map, int kVariant, int kPacks>
__global__ void __launch_bounds__(tuning::kMapThreads)
    map_kernel(const __grid_constant__ MapArguments args) {
  using Thread = Stages<Map, kVariant, kPacks>;
  const uint32_t first = blockIdx.x * (tuning::kMapThreads * kPacks) + threadIdx.x;
  const auto inside = [&](int u) { return first + u * tuning::kMapThreads < args.indexer.count; };

  // A pack past the end loads the last one again, which spares every load its predicate.
  uint32_t index[kPacks];
  FUSEWISE_UNROLL(u, kPacks) {
    index[u] = min(first + u * tuning::kMapThreads, args.indexer.count - 1);
  }
  uint32_t offset[kPacks][Thread::kSumPort];
  locate(args.indexer, index, offset);
  const auto address = [&](int port, int u) { return args.port[port].data + offset[u][port]; };

  wait_for_inputs(args.release_early);
  typename Thread::Outputs out;
  Thread::evaluate(args, address, out);
  Thread::store(args, address, inside, out);
}

// A block takes some kept positions (blockIdx.x) through one slice of the summed dimension
// (blockIdx.y). Neighbouring threads always take neighbouring packs: of one sum along rows, of
// different sums down columns.
template <class Map, int kVariant, int kPacks>
__global__ void __launch_bounds__(tuning::kSumThreads)
    sum_kernel(const __grid_constant__ SumArguments sums) {
  using Thread = Stages<Map, kVariant, kPacks>;
  using S = typename Thread::S;
  constexpr int kWidth = Thread::kWidth;
  const MapArguments& args = sums.map;

  const int places = tuning::kSumThreads / sums.lanes;
  const int lane = sums.along_rows ? threadIdx.x % sums.lanes : threadIdx.x / places;
  const uint32_t place =
      blockIdx.x * places + (sums.along_rows ? threadIdx.x / sums.lanes : threadIdx.x % places);
  const bool placed = place < args.indexer.count;
  uint32_t index[1] = {placed ? place : 0};
  uint32_t offset[1][Thread::kSumPort + Map::kOutputs];
  locate(args.indexer, index, offset);

  const int64_t first = blockIdx.y * sums.slice_length + lane;
  const int length = int(min(sums.slice_length - lane, sums.length - first));
  char* start[Thread::kSumPort];
  FUSEWISE_UNROLL(p, Thread::kSumPort) {
    start[p] = args.port[p].data + offset[0][p] + first * sums.step[p];
  }

  wait_for_inputs(args.release_early);
  S sum[Map::kOutputs][kWidth] = {};
#pragma unroll 1
  for (int at = 0; placed && at < length; at += kPacks * sums.lanes) {
    const auto inside = [&](int u) { return u == 0 || at + u * sums.lanes < length; };
    const auto address = [&](int port, int u) {
      return start[port] + uint32_t(inside(u) ? at + u * sums.lanes : at) * sums.step[port];
    };
    typename Thread::Outputs out;
    Thread::evaluate(args, address, out);
    Thread::store(args, address, inside, out);
    FUSEWISE_UNROLL(u, kPacks) {
      if (!inside(u)) continue;
      FUSEWISE_UNROLL(m, Map::kOutputs) {
        FUSEWISE_UNROLL(i, kWidth) sum[m][i] += out[m][u * kWidth + i];
      }
    }
  }

  FUSEWISE_UNROLL(m, Map::kOutputs) {
    const int p = Thread::kSumPort + m;
    if (args.port[p].form == Form::Absent) continue;
    sum_lanes<tuning::kSumThreads>(sum[m], lane, sums.lanes, sums.along_rows ? 1 : places);
    if (lane != 0 || !placed) continue;
    if (sums.along_rows) {
      FUSEWISE_UNROLL(i, kWidth - 1) sum[m][0] += sum[m][i + 1];
    }
    char* const to = args.port[p].data + offset[0][p] + blockIdx.y * sums.step[p];
    Tile<Thread::kBiasStorage, 1, kWidth>::store(
        args.port[p].dtype, [&](int i) { return to + size_t(i) * sums.element_stride[p]; },
        [&](int i) { return i == 0 || !sums.along_rows; }, sum[m]);
  }
}

template <Direction kDirection>
struct KernelTable {
  template <class Formula>
  static const Kernels* visit() {
    using Map = math::Map<Formula, kDirection>;
    static const Kernels kernels{Map::kInputs, Map::kBiased, Map::kOutputs, maps<Map>(),
                                 sums<Map>()};
    return &kernels;
  }

  template <class Map>
  static ByVariant maps() {
    return by_variant<Map::kPairs>([]<class Variant>(Variant) {
      return &map_kernel<Map, Variant::value, map_packs(kVariants[Variant::value], Map::kInputs)>;
    });
  }

  template <class Map>
  static ByVariant sums() {
    if constexpr (Map::kSums) {
      return by_variant<Map::kPairs>([]<class Variant>(Variant) {
        return &sum_kernel<Map, Variant::value, sum_packs(kVariants[Variant::value], Map::kInputs)>;
      });
    } else {
      return {};
    }
  }
};

template <Family kFamily, Direction kDirection>
const Kernels& kernels_of(int row) {
  return *visit_formula<kFamily, KernelTable<kDirection>>(row);
}

}  // namespace fusewise::cuda
