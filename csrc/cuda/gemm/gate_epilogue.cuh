// The epilogue of gate_gemm.h, for the tile of one warpgroup.
//
// CUTLASS's own epilogues unroll over the whole tile, which would take one kernel per activation.
// This one moves the rounded accumulators through shared memory, and loops over their rows.
#pragma once

#include "cuda/common/precision.cuh"

#include <cutlass/cutlass.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/tensor.hpp>

#include "cuda/common/packed_gate.cuh"
#include "cuda/gemm/gate_gemm.h"

namespace fusewise::cuda {

template <DType kType, Direction kDirection, int kTileRows, int kTileColumns>
class GateEpilogue {
  static constexpr bool kBackward = kDirection == Direction::Backward;
  static constexpr int kLoaded = kBackward ? 2 : 1;  // gate and up
  // One wgmma instruction makes a band of 64 rows, 16 for each warp.
  static constexpr int kBandRows = 64;
  static constexpr int kWarpRows = 16;
  static constexpr int kBands = kTileRows / kBandRows;
  static constexpr int kBandWords = kTileColumns / 4;  // Of one thread.
  // In one step, eight lanes share a row, and each takes every eighth pack of it.
  static constexpr int kPack = 8;
  static constexpr int kRowLanes = 8;
  static constexpr int kStepRows = 32 / kRowLanes;
  static constexpr int kPacks = kTileColumns / (kPack * kRowLanes);
  static constexpr int kCount = kPacks * kPack;
  static constexpr int kBandSteps = kWarpRows / kStepRows;

  using Words = uint32_t[kCount / 2];

 public:
  struct SharedStorage {
    // One more pack in each row spreads a column over the banks.
    cute::uint128_t band[kBandRows][kTileColumns / kPack + 1];
  };

  // What CUTLASS's kernel asks of an epilogue.
  using ElementC = void;
  using ElementD = void;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;
  using Arguments = GateOperands;
  using Params = GateOperands;
  static Params to_underlying_arguments(const auto&, const Arguments& given, void*) {
    return given;
  }
  static size_t get_workspace_size(const auto&, const Arguments&) { return 0; }

  CUTLASS_HOST_DEVICE explicit GateEpilogue(const Params& params) : args_(params) {}

  FUSEWISE_INLINE void operator()(auto /*problem*/, auto /*tile*/, auto coordinate,
                                  const auto& accumulators, auto /*mma*/, auto /*residue*/,
                                  int thread, char* shared) const {
    const int lane = thread % 32;
    const int warp_row = thread / 32 * kWarpRows;
    const int tile_row = cute::get<0>(coordinate) * kTileRows;
    const int tile_column = cute::get<1>(coordinate) * kTileColumns;
    const int column = tile_column + lane % kRowLanes * kPack;
    const auto band_row = [&](int step) {
      return warp_row + step % kBandSteps * kStepRows + lane / kRowLanes;
    };
    const auto row = [&](int step) {
      return tile_row + step / kBandSteps * kBandRows + band_row(step);
    };
    auto& band = reinterpret_cast<SharedStorage*>(shared)->band;

    uint32_t rounded[kBands * kBandWords];
    FUSEWISE_UNROLL(i, kBands * kBandWords) {
      rounded[i] = pack_pair<kType>(accumulators(2 * i), accumulators(2 * i + 1));
    }
    const auto stage_band = [&](int b) {
      __syncwarp();
      stage(rounded + b * kBandWords, &band[warp_row + lane % kWarpRows][lane / kWarpRows]);
      __syncwarp();
    };
    stage_band(0);  // First, to free its registers.
    Words next[kLoaded] = {};
    load(row(0), column, next);

#pragma unroll 1
    for (int step = 0; step < kBands * kBandSteps; ++step) {
      FUSEWISE_UNROLL(b, kBands) {
        if (b > 0 && step == b * kBandSteps) stage_band(b);
      }
      Words in[kLoaded + 1];
      memcpy(in, next, sizeof(next));
      if (step + 1 < kBands * kBandSteps) load(row(step + 1), column, next);
      FUSEWISE_UNROLL(u, kPacks) {
        const auto* pack = &band[band_row(step)][lane % kRowLanes + u * kRowLanes];
        load_words<16>(reinterpret_cast<const char*>(pack), in[kLoaded] + 4 * u);
      }

      Words product, grads[2];
      PackedGate<kType, kDirection, kCount>(args_).evaluate(in, product, grads);
      store(args_.product, row(step), column, product);
      if constexpr (kBackward) {
        store(args_.grad_gate, row(step), column, grads[0]);
        store(args_.grad_up, row(step), column, grads[1]);
      } else {
        store(args_.up, row(step), column, in[1]);
      }
    }
  }

 private:
  // Writes a warp's part of a band. Each lane names the first pack of one row of an 8×8 block.
  static FUSEWISE_INLINE void stage(const uint32_t* words, cute::uint128_t* to) {
    FUSEWISE_UNROLL(i, kBandWords / 4) {
      const uint32_t* four = words + 4 * i;
      cute::SM90_U32x4_STSM_N::copy(four[0], four[1], four[2], four[3], to[2 * i]);
    }
  }

  // Calls body(address, u) for those of a thread's packs that lie inside the matrix.
  FUSEWISE_INLINE void for_packs(const Matrix& matrix, int row, int column, auto body) const {
    char* const first = matrix.data + row * matrix.row_bytes + int64_t(column) * 2;
    FUSEWISE_UNROLL(u, kPacks) {
      const int offset = u * kRowLanes * kPack;
      if (row < args_.rows && column + offset < args_.columns) body(first + offset * 2, u);
    }
  }

  FUSEWISE_INLINE const Matrix& loaded(int n) const { return n == 0 ? args_.gate : args_.up; }

  FUSEWISE_INLINE void load(int row, int column, Words* words) const {
    FUSEWISE_UNROLL(n, kLoaded) {
      for_packs(loaded(n), row, column,
                [&](const char* from, int u) { load_words<16>(from, words[n] + 4 * u); });
    }
  }

  FUSEWISE_INLINE void store(const Matrix& matrix, int row, int column, const Words& words) const {
    if (matrix.data == nullptr) return;
    for_packs(matrix, row, column, [&](char* to, int u) { store_words<16>(to, words + 4 * u); });
  }

  const Params& args_;
};

}  // namespace fusewise::cuda
