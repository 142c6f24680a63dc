// Each thread loads 16 rows of a few columns, and stores 16 bytes of each column. So the transpose
// happens in registers, and a warp still reads and writes runs of at least 64 bytes. Every block
// finds the largest scale for itself, and so there are only as many as can run at once.
#include "cuda/fp8/e4m3.cuh"

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/fp8/fp8.h"

namespace fusewise::cuda {
namespace {

// The threads of a warp, and the warps of a block, along the source's rows and down its columns.
constexpr int kLanesAcross = 8, kLanesDown = kWarp / kLanesAcross;
constexpr int kWarpsAcross = 2, kWarpsDown = 2;
constexpr int kTileThreads = kWarpsAcross * kWarpsDown * kWarp;
constexpr int kTileRows = kWarpsDown * kLanesDown * kFp8Multiple;
constexpr int kTileBlocks = 4;  // That an SM holds, which limits the registers of a thread.

constexpr int columns_of_thread(DType dtype) { return dtype == DType::Float32 ? 4 : 8; }

struct TransposeArguments {
  Fp8Transpose call;
  int64_t tiles[kMostStacked];
  int tiles_across;
};

FUSEWISE_INLINE float largest_scale(const Fp8Transpose& call) {
  __shared__ float handed[kWarp];
  float largest = 0;
  for (const auto& source : call.sources) {
#pragma unroll 16
    for (int row = threadIdx.x; row < source.rows; row += kTileThreads) {
      largest = math::larger(largest, source.scales[row]);
    }
  }
  largest = warp_allreduce(largest, kWarp, Larger{});
  block_allreduce<1>(&largest, &handed, Larger{});
  return largest;
}

// A thread's part of a tile.
template <DType kType>
class Patch {
 public:
  FUSEWISE_INLINE Patch(const TransposeArguments& args, int64_t tile) {
    const Fp8Transpose& call = args.call;
    const bool is_second = tile >= args.tiles[0];
    const auto& [matrix, scales, rows] = call.sources[is_second];
    const auto own = uint32_t(is_second ? tile - args.tiles[0] : tile);
    const int across = own % args.tiles_across * kWarpsAcross + warp_index() % kWarpsAcross;
    const int down = own / args.tiles_across * kWarpsDown + warp_index() / kWarpsAcross;
    const int column = (across * kLanesAcross + lane_index() % kLanesAcross) * kColumns;
    const int row = (down * kLanesDown + lane_index() / kLanesAcross) * kFp8Multiple;
    if (column >= call.columns || row >= rows) return;
    to_ = call.result.data + column * call.result.row_bytes + row;
    to_ += is_second ? call.sources[0].rows : 0;
    FUSEWISE_UNROLL(r, kFp8Multiple) {
      if (row + r >= rows) continue;
      const int64_t offset = (row + r) * matrix.row_bytes + int64_t{column} * kBytesOf<kType>;
      load_words<kBytes>(matrix.data + offset, in_[r]);
      if constexpr (kType == DType::E4M3) scales_[r] = scales[row + r];
    }
  }

  FUSEWISE_INLINE void store(int64_t row_bytes, float inverse) const {
    if (to_ == nullptr) return;
    FUSEWISE_UNROLL(c, kColumns) {
      float q[kFp8Multiple];
      FUSEWISE_UNROLL(r, kFp8Multiple) q[r] = rescaled(r, c, inverse);
      uint32_t words[kFp8Multiple / 4];
      FUSEWISE_UNROLL(w, kFp8Multiple / 4) words[w] = pack_e4m3(q + 4 * w);
      store_words<kFp8Multiple>(to_ + c * row_bytes, words);
    }
  }

 private:
  static constexpr int kColumns = columns_of_thread(kType);
  static constexpr int kBytes = kColumns * kBytesOf<kType>;

  FUSEWISE_INLINE float rescaled(int r, int c, float inverse) const {
    if constexpr (kType == DType::E4M3) {
      const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(in_[r][c / 4] >> (c & 2) * 8, __NV_E4M3);
      return (c % 2 == 0 ? __low2float(pair) : __high2float(pair)) * (scales_[r] * inverse);
    } else {
      return element<kType>(in_[r], c) * inverse;
    }
  }

  char* to_ = nullptr;
  uint32_t in_[kFp8Multiple][kBytes / 4] = {};
  float scales_[kFp8Multiple] = {};
};

template <DType kType>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    fp8_transpose_kernel(const __grid_constant__ TransposeArguments args) {
  const Fp8Transpose& call = args.call;
  wait_for_inputs(/*launch_dependents=*/false);
  Patch<kType> patch(args, blockIdx.x);
  const float largest = largest_scale(call), inverse = 1 / largest;
  for (int i = blockIdx.x * kTileThreads + threadIdx.x; i < call.columns;
       i += gridDim.x * kTileThreads) {
    call.scale[i] = largest;
  }
  for (int64_t tile = blockIdx.x;; patch = Patch<kType>(args, tile)) {
    patch.store(call.result.row_bytes, inverse);
    if ((tile += gridDim.x) >= args.tiles[0] + args.tiles[1]) return;
  }
}

auto transpose_kernel_for(DType dtype) {
  using enum DType;
  if (dtype == E4M3) return fp8_transpose_kernel<E4M3>;
  if (dtype == Float32) return fp8_transpose_kernel<Float32>;
  return dtype == BFloat16 ? fp8_transpose_kernel<BFloat16> : fp8_transpose_kernel<Float16>;
}

}  // namespace

void launch_fp8_transpose(const Fp8Transpose& call, Stream stream) {
  const int tile_columns = kWarpsAcross * kLanesAcross * columns_of_thread(call.dtype);
  TransposeArguments args{call, {}, int(ceil_div(call.columns, tile_columns))};
  for (int s = 0; s < kMostStacked; ++s) {
    args.tiles[s] = ceil_div(call.sources[s].rows, kTileRows) * args.tiles_across;
  }
  const int64_t blocks =
      std::min<int64_t>(args.tiles[0] + args.tiles[1], multiprocessors() * kTileBlocks);
  launch(reinterpret_cast<const void*>(transpose_kernel_for(call.dtype)), {blocks, 1, kTileThreads},
         &args, stream);
}

}  // namespace fusewise::cuda
