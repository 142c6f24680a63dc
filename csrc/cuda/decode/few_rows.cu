// A block takes tiles of 16 rows of weights in turn, and its warps share their depth. The tensor
// cores multiply, with the weights as the left factor, so that 8 rows of x cost no more than one.
//
// A product may add its terms in any order. So a lane loads 16 neighbouring bytes of the weights
// and of x, and hands them to the instruction as they are, with no pass through shared memory.
#include "cuda/common/precision.cuh"

#include <algorithm>

#include "cuda/common/any_activation.cuh"
#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/decode/few_rows.h"
#include "math/rowwise/norms.h"

namespace fusewise::cuda {
namespace {

constexpr int kProductWarps = 16;
constexpr int kProductThreads = kProductWarps * kWarp;
constexpr int kPiece = 8;     // Elements of one load.
constexpr int kRowLanes = 4;  // That share a row of either factor.
constexpr int kHalfTile = 8;  // A lane has one row in each half of a tile, and one in a group of x.
constexpr int kPieces = 4;    // Of a row, that a lane has in flight.
constexpr int kPassDepth = kProductWarps * kRowLanes * kPieces * kPiece;
constexpr int kSectorElements = 16;
constexpr int kRowPadding = 64;  // In bytes. It spreads the rows of the norm over the banks.

struct FewRowsArguments {
  FewRows call;
  int tile_ends[kMostFewRowLayers];
  int tiles;
  int passes;
  bool launch_dependents;
};

template <DType kType>
FUSEWISE_INLINE void multiply_add(float* sums, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                                  uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define FUSEWISE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kType == DType::BFloat16) {
    FUSEWISE_MMA("bf16");
  } else {
    FUSEWISE_MMA("f16");
  }
#undef FUSEWISE_MMA
#endif
}

// So that it pushes neither x nor any code out of a cache.
FUSEWISE_INLINE uint4 load_once([[maybe_unused]] const char* address) {
  uint4 words = {};
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address), "l"(policy));
#endif
  return words;
}

// x has up to kGroups groups of 8 rows.
template <DType kType, int kGroups>
class FewRowsThread {
 public:
  // Two sets, so that a warp may be a tile ahead of the others.
  using Partials = float[2][kProductWarps][4 * kGroups][kWarp];

  FUSEWISE_INLINE FewRowsThread(const FewRowsArguments& args, char* shared)
      : args_(args),
        call_(args.call),
        partials_(*reinterpret_cast<Partials*>(shared)),
        normed_(shared + sizeof(Partials)) {}

  FUSEWISE_INLINE void run() {
    Place place{int(blockIdx.x), 0};
    if (call_.reads_early) load(place);
    // A hint to the cache cannot see a stale value, so it need not wait for the kernel before.
    if (call_.norm_weight.data && int(threadIdx.x) * kSectorElements < call_.depth) {
      prefetch(call_.norm_weight.data + 2 * kSectorElements * threadIdx.x);
    }
    wait_for_inputs(args_.launch_dependents);
    if (!call_.reads_early) load(place);

    const Matrix x = call_.normalizes ? normalize() : call_.x;
    float sums[4 * kGroups] = {};
    for (int turn = 0; place.tile < args_.tiles;) {
      multiply(x, place.pass, sums);
      const Place next = after(place);
      if (next.tile < args_.tiles) load(next);
      if (next.pass == 0) finish(place.tile, sums, partials_[turn ^= 1]);
      place = next;
    }
  }

 private:
  using M = math::Approximate<float, math::Full>;
  static constexpr Storage kStorage =
      kType == DType::BFloat16 ? Storage::BFloat16 : Storage::Float16;

  struct Place {
    int tile;
    int pass;
  };

  // One half of a tile, as this lane sees it.
  struct Half {
    const FewRows::Layer& layer;
    int column;
  };

  FUSEWISE_INLINE Place after(Place place) const {
    if (place.pass + 1 < args_.passes) return {place.tile, place.pass + 1};
    return {place.tile + int(gridDim.x), 0};
  }

  // A gated tile has the same columns of both layers, so that they meet in one thread.
  FUSEWISE_INLINE Half half_of(int tile, int half) const {
    const int row = lane_index() / kRowLanes;
    if (call_.is_gated) return {call_.layers[half], tile * kHalfTile + row};
    const int layer = int(tile >= args_.tile_ends[0]) + int(tile >= args_.tile_ends[1]);
    const int first = layer == 0 ? 0 : args_.tile_ends[layer - 1];
    return {call_.layers[layer], ((tile - first) * 2 + half) * kHalfTile + row};
  }

  // Two pieces in a row make up whole cache lines.
  static FUSEWISE_INLINE int depth_of(int pass, int piece) {
    const int line = piece / 2 * kProductWarps + warp_index();
    return pass * kPassDepth +
           ((line * 2 + piece % 2) * kRowLanes + lane_index() % kRowLanes) * kPiece;
  }

  FUSEWISE_INLINE void load(Place place) {
    FUSEWISE_UNROLL(half, 2) {
      const auto [layer, column] = half_of(place.tile, half);
      const char* row = layer.weight.data + min(column, layer.columns - 1) * layer.weight.row_bytes;
      FUSEWISE_UNROLL(piece, kPieces) {
        const int depth = depth_of(place.pass, piece);
        weights_[half][piece] = depth < call_.depth ? load_once(row + 2 * depth) : uint4{};
      }
    }
  }

  FUSEWISE_INLINE void multiply(const Matrix& x, int pass, float* sums) const {
    FUSEWISE_UNROLL(group, kGroups) {
      const int row = group * kHalfTile + lane_index() / kRowLanes;
      FUSEWISE_UNROLL(piece, kPieces) {
        const int depth = depth_of(pass, piece);
        uint32_t b[4] = {};
        if (row < call_.rows && depth < call_.depth) {
          load_words<16>(x.data + row * x.row_bytes + 2 * depth, b);
        }
        const uint4 &low = weights_[0][piece], &high = weights_[1][piece];
        multiply_add<kType>(sums + 4 * group, low.x, high.x, low.y, high.y, b[0], b[1]);
        multiply_add<kType>(sums + 4 * group, low.z, high.z, low.w, high.w, b[2], b[3]);
      }
    }
  }

  // Of each four sums, the first two are of the tile's first half, for two rows of x.
  FUSEWISE_INLINE void finish(int tile, float* sums, float (*partials)[4 * kGroups][kWarp]) const {
    FUSEWISE_UNROLL(i, 4 * kGroups) partials[warp_index()][i][lane_index()] = sums[i], sums[i] = 0;
    __syncthreads();
    const int group = warp_index() / 2,
              row = group * kHalfTile + lane_index() % kRowLanes * 2 + warp_index() % 2;
    if (group >= kGroups || row >= call_.rows) return;
    float totals[2] = {};
    FUSEWISE_UNROLL(half, 2) {
      const auto [layer, column] = half_of(tile, half);
      if (column >= layer.columns) return;
      FUSEWISE_UNROLL(w, kProductWarps) {
        totals[half] += partials[w][4 * group + 2 * half + warp_index() % 2][lane_index()];
      }
      if (layer.bias.data) totals[half] += load_one<kStorage>(layer.bias.data + 2 * column, kType);
      if (!call_.is_gated) store(layer.result, row, column, totals[half]);
    }
    if (call_.is_gated) store(call_.layers[0].result, row, half_of(tile, 0).column, gated(totals));
  }

  static FUSEWISE_INLINE void store(const Matrix& matrix, int row, int column, float value) {
    store_one<kStorage>(matrix.data + row * matrix.row_bytes + 2 * column, kType, value);
  }

  FUSEWISE_INLINE float gated(const float* totals) const {
    const float x[] = {math::round_to(totals[0], kType), math::round_to(totals[1], kType)};
    float y;
    ActivationSet<Family::Gated, true, Direction::Forward>::Map::choose(
        call_.activation, [&]<class Map>(Map) { Map::template apply<M>(x, &y, call_.gate); });
    return y;
  }

  // Unlike store_pack, also to shared memory.
  static FUSEWISE_INLINE void write(char* to, const float* values) {
    uint32_t words[4];
    encode<kType, kPiece>(values, words);
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  }

  // Every block makes the norm for itself, in shared memory. The rows share its warps.
  FUSEWISE_INLINE Matrix normalize() const {
    __shared__ float squares[kProductWarps];
    const Matrix normed{normed_, 2 * call_.depth + kRowPadding};
    const int warps = kProductWarps / call_.rows, row = warp_index() / warps;
    const auto for_own_pieces = [&](auto body) {
      if (row >= call_.rows) return;
      const int first = (warp_index() % warps * kWarp + lane_index()) * kPiece;
#pragma unroll 1
      for (int depth = first; depth < call_.depth; depth += warps * kWarp * kPiece) {
        body(
            [&](const Matrix& matrix) { return matrix.data + row * matrix.row_bytes + 2 * depth; });
      }
    };

    float total = 0;
    for_own_pieces([&](auto at) {
      float h[kPiece], addend[kPiece] = {};
      load_pack<kType, kPiece>(at(call_.x), h);
      if (call_.addend.data) load_pack<kType, kPiece>(at(call_.addend), addend);
      FUSEWISE_UNROLL(i, kPiece) {
        h[i] = math::round_to(h[i] + addend[i], kType);
        total += h[i] * h[i];
      }
      write(at(normed), h);
      if (call_.sum.data && blockIdx.x == 0) write(at(call_.sum), h);
    });
    total = warp_allreduce(total, kWarp, Plus{});
    if (lane_index() == 0) squares[warp_index()] = total;
    __syncthreads();

    for_own_pieces([&](auto at) {
      float h[kPiece], weight[kPiece], sum = 0;
      FUSEWISE_UNROLL(i, kPiece) weight[i] = 1;
      if (call_.norm_weight.data) load_pack<kType, kPiece>(at(call_.norm_weight), weight);
      load_pack<kType, kPiece>(at(normed), h);
      for (int w = 0; w < warps; ++w) sum += squares[row * warps + w];
      const float r = math::RmsNorm::factors<M>(&sum, 1.0F / float(call_.depth), call_.norm);
      FUSEWISE_UNROLL(i, kPiece)
        math::RmsNorm::outputs<float>({h[i], weight[i]}, r, call_.norm, h + i);
      write(at(normed), h);
    });
    __syncthreads();
    return normed;
  }

  const FewRowsArguments& args_;
  const FewRows& call_;
  Partials& partials_;
  char* normed_;
  uint4 weights_[2][kPieces];
};

template <DType kType, int kGroups>
__global__ void __launch_bounds__(kProductThreads, tuning::few_rows_blocks(kGroups))
    few_rows_kernel(const __grid_constant__ FewRowsArguments args) {
  extern __shared__ uint4 shared[];
  FewRowsThread<kType, kGroups>(args, reinterpret_cast<char*>(shared)).run();
}

template <int kGroups>
void launch_groups(FewRowsArguments args, DType dtype, Stream stream) {
  const FewRows& call = args.call;
  const size_t normed_bytes = call.normalizes ? call.rows * (2 * call.depth + kRowPadding) : 0;
  const Grid grid{
      std::min(args.tiles, multiprocessors() * tuning::few_rows_blocks(kGroups)), 1,
      kProductThreads,
      sizeof(typename FewRowsThread<DType::BFloat16, kGroups>::Partials) + normed_bytes};
  args.launch_dependents = grid.launches_dependents();
  const auto kernel = dtype == DType::BFloat16 ? few_rows_kernel<DType::BFloat16, kGroups>
                                               : few_rows_kernel<DType::Float16, kGroups>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
}

}  // namespace

bool has_few_rows_kernel() {
  return ptx_version(reinterpret_cast<const void*>(few_rows_kernel<DType::BFloat16, 1>)) >= 80;
}

void launch_few_rows(const FewRows& call, DType dtype, Stream stream) {
  FewRowsArguments args{call};
  for (int i = 0; i < kMostFewRowLayers; ++i) {
    args.tile_ends[i] = args.tiles += int(ceil_div(call.layers[i].columns, 2 * kHalfTile));
  }
  if (call.is_gated) args.tiles = int(ceil_div(call.layers[0].columns, kHalfTile));
  args.passes = int(ceil_div(call.depth, kPassDepth));
  (call.rows <= kHalfTile ? launch_groups<1> : launch_groups<2>)(args, dtype, stream);
}

}  // namespace fusewise::cuda
