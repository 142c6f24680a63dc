// The kernels that make the e4m3 operands of matrix products. All rows are aligned.
#pragma once

#include <span>

#include "cuda/gemm/gate_gemm.h"

namespace fusewise::cuda {

// What both sizes of an operand are a multiple of.
constexpr int kFp8Multiple = 16;
constexpr int kMostStacked = 2;

// Matrices, one above the other, whose transpose gets one scale: the largest of their rows'.
struct Fp8Transpose {
  struct Source {
    Matrix matrix;
    const float* scales;
    int rows = 0;
  };

  Source sources[kMostStacked];  // The rows of all but the last are a multiple of kFp8Multiple.
  DType dtype;  // e4m3 has been divided by its rows' scales, and a wider one has not.
  int columns;
  Matrix result;  // Padded with zeros.
  float* scale;   // It is written `columns` times.
};

void launch_fp8_transpose(const Fp8Transpose& call, Stream stream);

// A gate with 16-bit inputs. Its results are rounded to that dtype, and then stored as e4m3.
struct Fp8Gate {
  GateOperands gate;
  Matrix grad;
  float* product_scales;  // Forward finds them, and backward reads them.
  float* grad_scales;     // grad_gate and grad_up share them.
};

// Whether the results of a row fit shared memory.
bool fits_fp8_gate(int64_t result_columns);

template <Direction kDirection>
void launch_fp8_gate(const Fp8Gate& call, DType dtype, Stream stream);

}  // namespace fusewise::cuda
