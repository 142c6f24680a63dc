// The map kernel, the map kernel with sums, and the table of their instantiations.
#pragma once

#include "cuda/common/stages.cuh"

#include "cuda/common/any_activation.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/elementwise/map_kernels.h"
#include "math/elementwise/table.h"

namespace fusewise::cuda {

// A map kernel's operands are its inputs, their biases and its outputs. Sums come after them.
template <class Map>
constexpr int kMapOperands = Map::kInputs + Map::kBiased + Map::kOutputs;

template <int kVariant>
constexpr int kMapAxes = map_axes(kVariants[kVariant].width);

// A flat grid over all packs, so that one row fills the chip as well as many do.
template <class Map, int kVariant, int kPacks>
__global__ void __launch_bounds__(tuning::kMapThreads) map_kernel(
    const __grid_constant__ KernelArguments<kMapOperands<Map>, kMapAxes<kVariant>> args) {
  using Thread = Stages<Map, kVariant, kPacks>;
  const uint32_t first = blockIdx.x * (tuning::kMapThreads * kPacks) + threadIdx.x;
  const auto inside = [&](int u) {
    return first + u * tuning::kMapThreads < args.offset_calc.count;
  };

  // A pack past the end loads the last one again, which spares every load its predicate.
  uint32_t index[kPacks];
  FUSEWISE_UNROLL(u, kPacks) {
    index[u] = min(first + u * tuning::kMapThreads, args.offset_calc.count - 1);
  }
  uint32_t offset[kPacks][Thread::kSumOperand];
  locate(args.offset_calc, index, offset);
  const auto address = [&](int operand, int u) {
    return args.operand[operand].data + offset[u][operand];
  };

  wait_for_inputs(args, args);
  typename Thread::Outputs out;
  Thread::evaluate(args, address, out);
  Thread::store(args, address, inside, out);
}

// A block takes some kept positions (blockIdx.x) through one slice of the summed dimension
// (blockIdx.y). Neighbouring threads always take neighbouring packs: of one sum along rows, of
// different sums down columns.
template <class Map, int kVariant, int kPacks>
__global__ void __launch_bounds__(tuning::kSumThreads,
                                  tuning::sum_blocks_per_sm(is_fixed(kVariants[kVariant].storage),
                                                            Map::kInputs))
    sum_kernel(
        const __grid_constant__ SumArguments<kMapOperands<Map> + Map::kOutputs, kMapAxes<kVariant>>
            sums) {
  using Thread = Stages<Map, kVariant, kPacks>;
  using S = typename Thread::S;
  constexpr int kWidth = Thread::kWidth;
  constexpr bool kPrefetches = tuning::sum_prefetches(access_bytes(kVariants[kVariant]));
  const auto& args = sums.map;

  const int lane_bits = __ffs(sums.lanes) - 1;
  const int places = tuning::kSumThreads >> lane_bits;
  const int lane = sums.along_rows ? threadIdx.x & (sums.lanes - 1)
                                   : (threadIdx.x << lane_bits) / tuning::kSumThreads;
  const uint32_t place = blockIdx.x * places +
                         (sums.along_rows ? threadIdx.x >> lane_bits : threadIdx.x & (places - 1));
  const bool placed = place < args.offset_calc.count;
  uint32_t index[1] = {placed ? place : 0};
  uint32_t offset[1][Thread::kSumOperand + Map::kOutputs];
  locate(args.offset_calc, index, offset);

  const int64_t first = blockIdx.y * sums.slice_length;
  const int length = int(min(sums.slice_length, sums.length - first));
  const auto address_at = [&](int operand, uint32_t at) {
    // The slice's start is the same for all threads, and so takes none of their registers.
    char* const slice = args.operand[operand].data + first * sums.step[operand];
    if constexpr (kWidth == 1) {
      return slice + offset[0][operand] + at * sums.step[operand];
    } else {
      return slice + (offset[0][operand] + at * uint32_t(sums.step[operand]));
    }
  };

  wait_for_inputs(args, sums);
  const int turn = kPacks * sums.lanes;
  S sum[Map::kOutputs][kWidth] = {};
#pragma unroll 1
  for (int at = lane; placed && at < length; at += turn) {
    FUSEWISE_UNROLL(u, kPacks) {
      const int next = at + turn + u * sums.lanes;
      FUSEWISE_UNROLL(n, Map::kInputs) {
        if (kPrefetches && next < length && sums.step[n] != 0) prefetch(address_at(n, next));
      }
    }
    const auto inside = [&](int u) { return u == 0 || at + u * sums.lanes < length; };
    const auto address = [&](int operand, int u) {
      return address_at(operand, inside(u) ? at + u * sums.lanes : at);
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
    const int p = Thread::kSumOperand + m;
    if (args.operand[p].form == Form::Absent) continue;
    if (sums.along_rows) {
      S total[1] = {};
      FUSEWISE_UNROLL(i, kWidth) total[0] += sum[m][i];
      // A warp adds up its own lanes first.
      total[0] = warp_allreduce(total[0], sums.lanes, Plus{});
      if (sums.lanes > kWarp) {
        sum_lanes<tuning::kSumThreads>(total, lane / kWarp, sums.lanes / kWarp, kWarp);
      }
      sum[m][0] = total[0];
    } else {
      sum_lanes<tuning::kSumThreads>(sum[m], lane, sums.lanes, places);
    }
    if (lane != 0 || !placed) continue;
    char* const to = args.operand[p].data + offset[0][p] + blockIdx.y * sums.step[p];
    Tile<Thread::kBiasStorage, 1, kWidth>::store(
        args.operand[p].dtype, [&](int i) { return to + size_t(i) * sums.element_stride[p]; },
        [&](int i) { return i == 0 || !sums.along_rows; }, sum[m]);
  }
}

template <Family kFamily, Direction kDirection>
struct KernelTable {
  // The map whose kernel a formula runs in this variant: its own, or that of a set of activations.
  template <class Map, int kVariant, bool kIsAct = (Map::kBiased > 0)>
  using Compiled =
      std::conditional_t<kFamily != Family::Arithmetic &&
                             tuning::shares_kernel(kIsAct, kVariants[kVariant].width),
                         typename ActivationSet<kFamily, kIsAct, kDirection>::Map, Map>;

  template <class Formula>
  static const Kernels* visit() {
    using Map = math::Map<Formula, kDirection>;
    static const Kernels kernels{Map::kInputs, Map::kBiased,  Map::kOutputs,
                                 maps<Map>(),  smalls<Map>(), sums<Map>()};
    return &kernels;
  }

  template <class Map>
  static ByVariant maps() {
    return by_variant<Map::kPairs>([]<class Variant>(Variant) {
      return &map_kernel<Compiled<Map, Variant::value>, Variant::value,
                         map_packs(kVariants[Variant::value], Map::kInputs)>;
    });
  }

  template <class Map>
  static ByVariant smalls() {
    return by_variant<Map::kPairs>([]<class Variant>(Variant) {
      if constexpr (!Map::kBackward && has_small(kVariants[Variant::value])) {
        return &map_kernel<Map, Variant::value, 1>;
      } else {
        return static_cast<const void*>(nullptr);
      }
    });
  }

  template <class Map>
  static ByVariant sums() {
    if constexpr (Map::kSums) {
      return by_variant<Map::kPairs>([]<class Variant>(Variant) {
        return &sum_kernel<Compiled<Map, Variant::value>, Variant::value,
                           sum_packs(kVariants[Variant::value])>;
      });
    } else {
      return {};
    }
  }
};

template <Family kFamily, Direction kDirection>
const Kernels& kernels_of(int row) {
  return *visit_formula<kFamily, KernelTable<kFamily, kDirection>>(row);
}

}  // namespace fusewise::cuda
