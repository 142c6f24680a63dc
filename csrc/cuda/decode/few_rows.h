// Linear layers of a few rows, as in decoding, where reading the weights is all the work. One
// launch takes up to three layers of one input, the RMSNorm before them, and a gate after them:
//
//   sum = x + addend;  y = rms_norm(sum);  results = y weightᵀ + bias, or the gate of two of those
#pragma once

#include "cuda/gemm/gate_gemm.h"

namespace fusewise::cuda {

constexpr int kMostFewRows = 16;
constexpr int kMostFewRowLayers = 3;

// All of it has one 16-bit dtype. The rows of x, `addend` and the weights are aligned.
struct FewRows {
  struct Layer {
    Matrix weight;
    Matrix bias;
    Matrix result;
    int columns = 0;
  };

  int rows = 0;
  int depth = 0;
  Matrix x;

  bool normalizes = false;
  Matrix addend, sum, norm_weight;
  RowOptions<float> norm;

  bool reads_early = false;  // The weights, which the kernel before does not write.
  int layer_count = 0;
  Layer layers[kMostFewRowLayers];

  // The first layer is the activated one, and has the result.
  bool is_gated = false;
  int activation = 0;  // As in kFirstActLike.
  Options<float> gate;
};

// Whether the current device, and the code that was built for it, have the instructions.
bool has_few_rows_kernel();

void launch_few_rows(const FewRows& call, DType dtype, Stream stream);

}  // namespace fusewise::cuda
