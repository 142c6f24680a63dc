// The unit of work that a CPU kernel takes: some rows of some columns.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/tuning.h"
#include "engine/plane_plans.h"
#include "engine/row_plans.h"

namespace fusewise::cpu {

struct BlockOperand : Operand {
  int64_t stride = 0;  // In bytes, like row_stride.
  int64_t row_stride = 0;
};

// No two blocks write the same partial sums. A block has one for each row if `sums_rows`, and else
// one for each column.
struct Block {
  BlockOperand operand[slot::kCount];
  int64_t columns = 0;
  int64_t rows = 0;
  Options<double> options;
  Pairing pairing = Pairing::None;
  bool sums_rows = false;
};

// The same elements, with rows and columns exchanged. A kernel then runs down narrow rows' columns.
inline Block transposed(Block block) {
  std::swap(block.rows, block.columns);
  for (BlockOperand& operand : block.operand) std::swap(operand.stride, operand.row_stride);
  block.pairing = Pairing::None;
  return block;
}

using MapKernel = void (*)(const Block&);
using RowKernel = void (*)(const Block&, const RowOptions<double>&);

// The kernels of one instruction set.
struct Kernels {
  MapKernel (*map)(FormulaId, Direction, Precision);
  RowKernel (*rows)(RowFormula);
  void (*weighted_sum)(const Block&, const WeightedSumPlan&);
  void (*dequantise)(const Block&);
  void (*quantise)(const Block&, const QuantPlan&);
  void (*loss)(const Block&, const LossPlan&);
  void (*plane)(const Block&, const PlanePlan&);
};

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace baseline {
extern const Kernels kKernels;
// These serve every instruction set.
extern const Kernels kDoubleKernels;
void store_doubles(const Operand& to, int64_t first, const double* values, int64_t count);
double load_double(const char* from, DType dtype);
}  // namespace baseline

}  // namespace fusewise::cpu
