// A norm's backward for the usual operands: dense 16-bit rows, and parameters that all rows share.
//
// It gives the bits of row_kernel, whose time at these widths goes into waiting for each row and
// into being general. Here each thread has its own packs of the next rows copied to shared memory,
// and reads them there in each pass, so that they take no registers.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/rowwise/row_kernel.cuh"
#include "math/rowwise/layer_norm.h"

namespace fusewise::cuda {

template <class F>
constexpr bool kHasDenseBackward = std::is_base_of_v<math::RmsNormBackward, F> ||
                                   std::is_base_of_v<math::LayerNormBackward<false>, F>;

template <class F>
constexpr int kPipedInputs = std::popcount(math::RowTraits<F>::kOwnData);

template <class F>
constexpr size_t piped_bytes(int threads) {
  return size_t{16} * tuning::kPipedRows * kPipedInputs<F> * tuning::kRowShares * threads;
}

template <class F, DType kType>
class DenseBackwardThread {
 public:
  FUSEWISE_INLINE DenseBackwardThread(const RowArguments<F>& args, uint4* shared)
      : args_(args), shared_(shared + threadIdx.x), options_(args.options32) {
    options_.dtype = kType;
  }

  FUSEWISE_INLINE void run() {
    wait_for_inputs(args_.walk.map, args_);
    FUSEWISE_UNROLL(stage, kStages - 1) request(blockIdx.x + stage * gridDim.x, stage);
    FUSEWISE_UNROLL(n, kInputs) {
      if (has(Traits::kOwnData | Traits::kUnloadedInputs, n)) continue;
      const auto address = [&](int u) { return at(n, 0, inside(u) ? column(u) : 0); };
      Tile<Storage::Any32, kShare, kShares>::load(operand(n), address, parameters_[n]);
    }
    if constexpr (Traits::kDrawnInputs != 0) draw_ = draw_of<F>(args_.walk);
#pragma unroll 1
    for (row_ = blockIdx.x; row_ < rows(); row_ += gridDim.x) {
      request(row_ + (kStages - 1) * gridDim.x, stage_ == 0 ? kStages - 1 : stage_ - 1);
      __pipeline_wait_prior(kStages - 1);
      run_row();
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    }
    FUSEWISE_UNROLL(c, kColumnSums) {
      const int p = kInputs + kStored + c;
      if (!has(args_.sum_slots, p)) continue;
      float* const slice =
          reinterpret_cast<float*>(operand(p).data) + blockIdx.x * args_.slice_elements;
      for_each_share([&](int u) {
        store_pack<DType::Float32, kShare>(reinterpret_cast<char*>(slice + column(u)),
                                           column_sums_[c][u]);
      });
    }
  }

 private:
  using Traits = math::RowTraits<F>;
  using M = FullMath<Storage::Any32>;
  using Held = typename F::template Held<float>;
  static constexpr int kInputs = Traits::kInputs;
  static constexpr int kStored = Traits::kStored;
  static constexpr int kColumnSums = Traits::kColumnSums;
  static constexpr int kShares = tuning::kRowShares;
  static constexpr int kStages = tuning::kPipedRows;
  static constexpr int kPiped = kPipedInputs<F>;
  static_assert(Traits::kOwnData == (1U << kPiped) - 1, "the data must be the first inputs");

  static FUSEWISE_INLINE bool has(unsigned mask, int n) { return (mask >> n & 1) != 0; }
  static FUSEWISE_INLINE uint32_t column(int u) { return (u * blockDim.x + threadIdx.x) * kShare; }

  FUSEWISE_INLINE bool inside(int u) const { return column(u) < uint32_t(args_.walk.width); }
  FUSEWISE_INLINE uint32_t rows() const { return args_.walk.map.offset_calc.count; }
  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE char* at(int p, uint32_t row, uint32_t column) const {
    const uint32_t start = row * args_.walk.map.offset_calc.outer_stride[p];
    return operand(p).data + (start + column * uint32_t(args_.walk.stride[p]));
  }

  FUSEWISE_INLINE uint4* staged(int stage, int n, int u) const {
    return shared_ + ((stage * kPiped + n) * kShares + u) * blockDim.x;
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_share(Body body) const {
    FUSEWISE_UNROLL(u, kShares) {
      if (inside(u)) body(u);
    }
  }

  FUSEWISE_INLINE void request(uint32_t row, int stage) const {
    FUSEWISE_UNROLL(n, kPiped) {
      if (row >= rows() || operand(n).form == Form::Absent) continue;
      for_each_share(
          [&](int u) { __pipeline_memcpy_async(staged(stage, n, u), at(n, row, column(u)), 16); });
    }
    __pipeline_commit();
  }

  // The compiler drops what a pass does not use.
  FUSEWISE_INLINE void hold(int u, Held* held) const {
    constexpr uint32_t kZeros = 0x80008000;
    float in[kInputs][kShare] = {};
    FUSEWISE_UNROLL(n, kInputs) {
      if (n < kPiped) {
        uint4 pack{kZeros, kZeros, kZeros, kZeros};
        if (n == 0 || operand(n).form != Form::Absent) pack = *staged(stage_, n, u);
        const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
        FUSEWISE_UNROLL(i, kShare) in[n][i] = element<kType>(words, i);
      } else if (has(Traits::kDrawnInputs, n)) {
        draw_keeps<kShare>(draw_, row_ * uint32_t(args_.walk.width) + column(u), in[n]);
      } else if (!has(Traits::kUnloadedInputs, n)) {
        FUSEWISE_UNROLL(i, kShare) in[n][i] = parameters_[n][u * kShare + i];
      }
    }
    FUSEWISE_UNROLL(i, kShare) {
      float x[kInputs];
      FUSEWISE_UNROLL(n, kInputs) x[n] = in[n][i];
      held[i] = F::template hold<M>(x, options_);
    }
  }

  template <int kCount, class Terms>
  FUSEWISE_INLINE void add_up(float* sums, Terms terms_of) {
    __shared__ float handed[2][kCount][kWarp];
    float shares[kCount][kShare];
    FUSEWISE_UNROLL(s, kCount) {
      FUSEWISE_UNROLL(i, kShare) shares[s][i] = -0.0F;
    }
    for_each_share([&](int u) {
      Held held[kShare];
      hold(u, held);
      FUSEWISE_UNROLL(i, kShare) {
        float terms[kCount];
        terms_of(held[i], terms);
        FUSEWISE_UNROLL(s, kCount) shares[s][i] += terms[s];
      }
    });
    FUSEWISE_UNROLL(s, kCount) sums[s] = chunk_sum<kShare>(shares[s], kWarp);
    block_allreduce<kCount>(sums, handed[turn_ ^= 1], Plus{});
  }

  FUSEWISE_INLINE void run_row() {
    math::Centring<float> centring = args_.row32;
    if constexpr (F::kCentres) {
      add_up<1>(&centring.mean, [](const Held& held, float* terms) { terms[0] = held.x; });
      centring.mean *= centring.per_column;
    }
    float sums[F::kSums];
    add_up<F::kSums>(
        sums, [&](const Held& held, float* terms) { math::row_terms<F>(held, centring, terms); });
    const auto factors = math::row_factors<F, M>(sums, centring, options_);

    for_each_share([&](int u) {
      Held held[kShare];
      hold(u, held);
      float out[kStored][kShare];
      F::with_constant_flags(options_, [&](const RowOptions<float>& options) {
        FUSEWISE_UNROLL(i, kShare) {
          float y[Traits::kOutputs];
          F::outputs(held[i], factors, options, y);
          FUSEWISE_UNROLL(m, kStored) out[m][i] = y[m];
          FUSEWISE_UNROLL(c, kColumnSums) column_sums_[c][u][i] += y[kStored + c];
        }
      });
      FUSEWISE_UNROLL(m, kStored) {
        if (operand(kInputs + m).form == Form::Absent) continue;
        store_pack<kType, kShare>(at(kInputs + m, row_, column(u)), out[m]);
      }
    });
  }

  const RowArguments<F>& args_;
  uint4* shared_;
  RowOptions<float> options_;
  uint32_t row_;
  int stage_ = 0;
  int turn_ = 0;
  Draw draw_;
  float parameters_[kInputs][kMostHeld];
  float column_sums_[kColumnSums][kShares][kShare] = {};
};

template <class F, DType kType>
__global__ void __launch_bounds__(column_sum_threads<F>(true))
    dense_backward_kernel(const __grid_constant__ RowArguments<F> args) {
  extern __shared__ uint4 piped[];
  DenseBackwardThread<F, kType>(args, piped).run();
}

// Null if the call is not of the usual kind.
template <class F>
const void* dense_backward_kernel_for(const RowArguments<F>& args, Variant variant) {
  using Traits = math::RowTraits<F>;
  const auto& map = args.walk.map;
  if (variant.width != kShare || length_of(args.walk.width) != Length::Held ||
      args.config.rows > 1 || args.sum_slots == 0 || args.accumulates ||
      map.offset_calc.inner_axes > 0 || args.group_rows != map.offset_calc.count) {
    return nullptr;
  }
  for (int p = 0; p < Traits::kOperands; ++p) {
    const Form form = map.operand[p].form;
    if (form == Form::Absent || ((Traits::kDrawnInputs | args.sum_slots) >> p & 1) != 0) continue;
    const int output = p - Traits::kInputs;
    const bool is_data = output < 0 ? p < kPipedInputs<F> : output < Traits::kStored;
    if (is_data ? form != Form::Dense : output >= 0 || map.offset_calc.outer_stride[p] != 0) {
      return nullptr;
    }
  }
  const void* const kernel = reinterpret_cast<const void*>(
      variant.storage == Storage::BFloat16 ? dense_backward_kernel<F, DType::BFloat16>
                                           : dense_backward_kernel<F, DType::Float16>);
  // Its blocks must all run at once.
  const bool fits = piped_bytes<F>(column_sum_threads<F>(true)) <= most_shared_bytes();
  return fits && ptx_version(kernel) >= 80 ? kernel : nullptr;
}

}  // namespace fusewise::cuda
