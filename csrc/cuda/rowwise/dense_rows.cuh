// LayerNorm and the norms' backward, for the usual operands: contiguous 16-bit rows, and parameters
// that all the rows of a group share. A group is all rows, or a sample that is modulated.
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
constexpr bool kHasDenseKernel =
    std::is_base_of_v<math::LayerNorm<false>, F> || std::is_base_of_v<math::RmsNormBackward, F> ||
    std::is_base_of_v<math::LayerNormBackward<false>, F>;

template <class F>
constexpr int kPipedInputs = std::popcount(math::RowTraits<F>::kOwnData);

// How many packs one thread has in shared memory.
template <class F>
constexpr int kPipedPacks = tuning::kPipedRows * kPipedInputs<F> * tuning::kRowShares;

template <class F>
constexpr size_t piped_bytes(int threads) {
  return sizeof(uint4) * kPipedPacks<F> * threads;
}

template <class F, DType kType>
class DenseRowThread {
 public:
  FUSEWISE_INLINE DenseRowThread(const RowArguments<F>& args, uint4* shared)
      : args_(args),
        shared_(shared + warp_index() * kWarp * kPipedPacks<F> + lane_index()),
        options_(args.options32),
        end_((blockIdx.z + 1) * args.group_rows) {
    options_.dtype = kType;
  }

  FUSEWISE_INLINE void run() {
    const uint32_t first = blockIdx.z * args_.group_rows + blockIdx.x;
    stage_absent_inputs();
    wait_for_inputs(args_.walk.map, args_);
    FUSEWISE_UNROLL(stage, kStages - 1) request(first + stage * gridDim.x, stage);
    FUSEWISE_UNROLL(n, kInputs) {
      if (has(Traits::kOwnData | Traits::kUnloadedInputs, n)) continue;
      const auto address = [&](int u) { return of_group(n, inside(u) ? column(u) : 0); };
      Tile<Storage::Any32, kShare, kShares>::load(operand(n), address, parameters_[n]);
    }
    if constexpr (Traits::kDrawnInputs != 0) draw_ = draw_of<F>(args_.walk);
#pragma unroll 1
    for (row_ = first; row_ < end_; row_ += gridDim.x) {
      request(row_ + (kStages - 1) * gridDim.x, stage_ == 0 ? kStages - 1 : stage_ - 1);
      __pipeline_wait_prior(kStages - 1);
      run_row();
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    }
    FUSEWISE_UNROLL(c, kColumnSums) {
      const int p = kInputs + kStored + c;
      if (!has(args_.sum_slots, p)) continue;
      float* const slice =
          reinterpret_cast<float*>(of_group(p, 0)) + blockIdx.x * args_.slice_elements;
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

  // A row that has a block to itself fills every thread's first share.
  FUSEWISE_INLINE bool inside(int u) const { return u == 0 || column(u) < width(); }
  FUSEWISE_INLINE uint32_t width() const { return uint32_t(args_.walk.width); }
  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE char* at(int p, uint32_t row, uint32_t column) const {
    return operand(p).data + (row * width() + column) * kBytesOf<kType>;
  }

  FUSEWISE_INLINE char* of_group(int p, uint32_t column) const {
    const uint32_t start = blockIdx.z * args_.walk.map.offset_calc.outer_stride[p];
    return operand(p).data + (start + column * uint32_t(args_.walk.stride[p]));
  }

  FUSEWISE_INLINE uint4* staged(int stage, int n, int u) const {
    return shared_ + ((stage * kPiped + n) * kShares + u) * kWarp;
  }

  FUSEWISE_INLINE void stage_absent_inputs() const {
    constexpr uint32_t kZeros = 0x80008000;  // -0, which changes no sum.
    FUSEWISE_UNROLL(n, kPiped) {
      if (operand(n).form != Form::Absent) continue;
      FUSEWISE_UNROLL(i, kStages * kShares) {
        *staged(i / kShares, n, i % kShares) = make_uint4(kZeros, kZeros, kZeros, kZeros);
      }
    }
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_share(Body body) const {
    FUSEWISE_UNROLL(u, kShares) {
      if (inside(u)) body(u);
    }
  }

  FUSEWISE_INLINE void request(uint32_t row, int stage) const {
    if (row < end_) {
      for_each_share([&](int u) {
        FUSEWISE_UNROLL(n, kPiped) {
          if (n > 0 && operand(n).form == Form::Absent) continue;
          __pipeline_memcpy_async(staged(stage, n, u), at(n, row, column(u)), 16);
        }
      });
    }
    __pipeline_commit();
  }

  // The compiler drops what a pass does not use.
  FUSEWISE_INLINE void hold(int u, Held* held, bool is_first_pass) {
    float in[kInputs][kShare] = {};
    FUSEWISE_UNROLL(n, kInputs) {
      if (n < kPiped) {
        const uint4 pack = *staged(stage_, n, u);
        const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
        FUSEWISE_UNROLL(i, kShare) in[n][i] = element<kType>(words, i);
      } else if (has(Traits::kDrawnInputs, n)) {
        draw_keeps<kShare>(draw_, row_ * width() + column(u), in[n]);
      } else if (!has(Traits::kUnloadedInputs, n)) {
        FUSEWISE_UNROLL(i, kShare) in[n][i] = parameters_[n][u * kShare + i];
      }
    }
    FUSEWISE_UNROLL(i, kShare) {
      float x[kInputs];
      FUSEWISE_UNROLL(n, kInputs) x[n] = in[n][i];
      held[i] = F::template hold<M>(x, options_);
      if constexpr (F::kResumes) {
        if (is_first_pass) values_[u][i] = held[i].x;
        held[i] = F::resume(values_[u][i], x, options_);
      }
    }
  }

  template <int kCount, class Terms>
  FUSEWISE_INLINE void add_up(float* sums, bool is_first_pass, Terms terms_of) {
    __shared__ float handed[2][kCount][kWarp];
    float shares[kCount][kShare];
    FUSEWISE_UNROLL(s, kCount) {
      FUSEWISE_UNROLL(i, kShare) shares[s][i] = -0.0F;
    }
    for_each_share([&](int u) {
      Held held[kShare];
      hold(u, held, is_first_pass);
      FUSEWISE_UNROLL(i, kShare) {
        float terms[kCount];
        terms_of(held[i], terms);
        FUSEWISE_UNROLL(s, kCount) shares[s][i] += terms[s];
      }
    });
    FUSEWISE_UNROLL(s, kCount) sums[s] = chunk_sum<kShare>(shares[s], 1);
    block_sums<kCount>(sums, handed[turn_ ^= 1]);
  }

  FUSEWISE_INLINE void run_row() {
    math::Centring<float> centring = args_.row32;
    if constexpr (F::kCentres) {
      add_up<1>(&centring.mean, /*is_first_pass=*/true,
                [](const Held& held, float* terms) { terms[0] = held.x; });
      centring.mean *= centring.per_column;
    }
    float sums[F::kSums];
    add_up<F::kSums>(sums, !F::kCentres, [&](const Held& held, float* terms) {
      math::row_terms<F>(held, centring, terms);
    });
    const auto factors = math::row_factors<F, M>(sums, centring, options_);

    for_each_share([&](int u) {
      Held held[kShare];
      hold(u, held, /*is_first_pass=*/false);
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
  uint32_t end_;  // Of the group's rows.
  int stage_ = 0;
  int turn_ = 0;
  Draw draw_;
  float parameters_[kInputs][kMostHeld];
  float values_[kShares][kShare] = {};  // The row itself, for a formula that resumes.
  float column_sums_[kColumnSums + 1][kShares][kShare] = {};
};

template <class F, DType kType>
__global__ void __launch_bounds__(column_sum_threads<F>(true))
    dense_row_kernel(const __grid_constant__ RowArguments<F> args) {
  extern __shared__ uint4 piped[];
  DenseRowThread<F, kType>(args, piped).run();
}

// Whether the data is contiguous, and all else is the same for the rows of a group.
template <class F>
bool has_dense_operands(const RowArguments<F>& args) {
  using Traits = math::RowTraits<F>;
  const auto& rows = args.walk.map.offset_calc;
  const bool has_groups = rows.inner_axes == 1;
  for (int p = 0; p < Traits::kOperands; ++p) {
    const Form form = args.walk.map.operand[p].form;
    if (form == Form::Absent || ((Traits::kDrawnInputs | args.sum_slots) >> p & 1) != 0) continue;
    const int output = p - Traits::kInputs;
    const bool is_data = output < 0 ? p < kPipedInputs<F> : output < Traits::kStored;
    const int64_t step = has_groups ? rows.axis[0].stride[p] : rows.outer_stride[p];
    const bool is_contiguous = form == Form::Dense && step == 2 * args.walk.width &&
                               (!has_groups || rows.outer_stride[p] == step * args.group_rows);
    if (is_data ? !is_contiguous : output >= 0 || step != 0) return false;
  }
  return true;
}

// False if the call is not of the usual kind. The arguments and the grid are row_kernel's.
template <class F>
bool launch_if_dense_rows(RowArguments<F> args, Variant variant, Grid grid, Stream stream) {
  constexpr int kResident = column_sum_threads<F>(true);
  const auto& rows = args.walk.map.offset_calc;
  if (variant.width != kShare || length_of(args.walk.width) != Length::Held ||
      args.config.rows > 1 || args.accumulates || rows.inner_axes > 1) {
    return false;
  }
  const uint32_t group_rows = rows.inner_axes == 1 ? rows.axis[0].size.value : rows.count;
  if constexpr (math::RowTraits<F>::kColumnSums == 0) {
    if (!tuning::pipes_forward(rows.count, args.walk.width, kPipedInputs<F>)) return false;
    grid.blocks_z = rows.count / group_rows;
    grid.blocks_x = std::max(blocks_in_turns(group_rows, grid.blocks_z, kResident / grid.threads),
                             ceil_div(group_rows, tuning::kMostForwardTurns));
    if (grid.blocks_x * tuning::kPipedRows > group_rows || grid.blocks_z > UINT16_MAX) return false;
    args.group_rows = group_rows;
    args.walk.map.launch_dependents = false;
  } else if (args.sum_slots == 0 || args.group_rows != group_rows) {
    return false;
  }
  const void* const kernel = reinterpret_cast<const void*>(
      variant.storage == Storage::BFloat16 ? dense_row_kernel<F, DType::BFloat16>
                                           : dense_row_kernel<F, DType::Float16>);
  if (!has_dense_operands(args) || piped_bytes<F>(kResident) > most_shared_bytes() ||
      ptx_version(kernel) < 80) {
    return false;
  }
  grid.shared_bytes = piped_bytes<F>(grid.threads);
  launch(kernel, grid, &args, stream);
  return true;
}

}  // namespace fusewise::cuda
