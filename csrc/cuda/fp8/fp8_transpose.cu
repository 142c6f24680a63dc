// Each thread loads 16 rows of a few columns, and stores 16 bytes of each column. So the transpose
// happens in registers, and a warp still reads and writes runs of at least 64 bytes.
#include "cuda/fp8/e4m3.cuh"

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/fp8/fp8.h"

namespace fusewise::cuda {
namespace {

constexpr int kScaleThreads = 1024;

// The threads of a warp, and the warps of a block, along the source's rows and its columns.
constexpr int kLanesAcross = 8, kLanesDown = kWarp / kLanesAcross;
constexpr int kWarpsAcross = tuning::kTransposeWarpsAcross,
              kWarpsDown = tuning::kTransposeWarpsDown;
constexpr int kTileThreads = kWarpsAcross * kWarpsDown * kWarp;
constexpr int kTileRows = kWarpsDown * kLanesDown * kFp8Multiple;

constexpr int columns_of_thread(DType dtype) { return dtype == DType::Float32 ? 4 : 8; }

struct TransposedPart {
  Fp8Transpose::Source source;
  int columns;
  int tiles_down;
  Matrix result;
  const float* scale;
};

__global__ void __launch_bounds__(kScaleThreads)
    largest_scale_kernel(const __grid_constant__ Fp8Transpose call) {
  __shared__ float handed[kWarp];
  wait_for_inputs(/*launch_dependents=*/true);
  float largest = 0;
  for (const auto& source : call.sources) {
#pragma unroll 8
    for (int row = threadIdx.x; row < source.rows; row += kScaleThreads) {
      largest = math::larger(largest, source.scales[row]);
    }
  }
  largest = warp_allreduce(largest, kWarp, Larger{});
  block_allreduce<1>(&largest, &handed, Larger{});
  for (int i = threadIdx.x; i < call.columns; i += kScaleThreads) call.scale[i] = largest;
}

template <DType kType>
FUSEWISE_INLINE float source_element(const uint32_t* words, int i) {
  if constexpr (kType == DType::E4M3) {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(words[i / 4] >> (i & 2) * 8, __NV_E4M3);
    return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
  } else {
    return element<kType>(words, i);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kTileThreads, tuning::kTransposeBlocks)
    fp8_transpose_kernel(const __grid_constant__ TransposedPart part) {
  constexpr int kColumns = columns_of_thread(kType), kBytes = kColumns * kBytesOf<kType>;
  const auto& [matrix, scales, rows] = part.source;
  const int across = blockIdx.x / part.tiles_down * kWarpsAcross + warp_index() % kWarpsAcross;
  const int down = blockIdx.x % part.tiles_down * kWarpsDown + warp_index() / kWarpsAcross;
  const int column = (across * kLanesAcross + lane_index() % kLanesAcross) * kColumns;
  const int row = (down * kLanesDown + lane_index() / kLanesAcross) * kFp8Multiple;
  if (column >= part.columns || row >= rows) return;

  // The kernel before writes only the scale, or another part of the result.
  uint32_t in[kFp8Multiple][kBytes / 4] = {};
  float factors[kFp8Multiple];
  FUSEWISE_UNROLL(r, kFp8Multiple) {
    factors[r] = 1;
    if (row + r >= rows) continue;
    const int64_t offset = (row + r) * matrix.row_bytes + int64_t{column} * kBytesOf<kType>;
    load_words<kBytes>(matrix.data + offset, in[r]);
    if constexpr (kType == DType::E4M3) factors[r] = scales[row + r];
  }
  wait_for_inputs(/*launch_dependents=*/false);
  const float inverse = 1 / *part.scale;
  FUSEWISE_UNROLL(r, kFp8Multiple) factors[r] *= inverse;

  FUSEWISE_UNROLL(c, kColumns) {
    float q[kFp8Multiple];
    FUSEWISE_UNROLL(r, kFp8Multiple) q[r] = source_element<kType>(in[r], c) * factors[r];
    uint32_t words[kFp8Multiple / 4];
    FUSEWISE_UNROLL(w, kFp8Multiple / 4) words[w] = pack_e4m3(q + 4 * w);
    store_words<kFp8Multiple>(part.result.data + (column + c) * part.result.row_bytes + row, words);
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
  launch(reinterpret_cast<const void*>(largest_scale_kernel), {1, 1, kScaleThreads}, &call, stream);
  const int tile_columns = kWarpsAcross * kLanesAcross * columns_of_thread(call.dtype);
  TransposedPart part{{}, call.columns, 0, call.result, call.scale};
  for (const auto& source : call.sources) {
    if (source.rows == 0) continue;
    part.source = source;
    part.tiles_down = int(ceil_div(source.rows, kTileRows));
    const Grid grid{ceil_div(call.columns, tile_columns) * part.tiles_down, 1, kTileThreads};
    launch(reinterpret_cast<const void*>(transpose_kernel_for(call.dtype)), grid, &part, stream);
    part.result.data += source.rows;
  }
}

}  // namespace fusewise::cuda
