// What the host passes to a kernel. A short kernel pays for every cache line of it, so the arrays
// are only as long as the kernel has operands.
#pragma once

#include <cstdint>

#include "engine/plan.h"

namespace fusewise::cuda {

constexpr int kWarp = 32;
constexpr int kShare = 8;  // A lane's elements of a chunk of a row (row_fragment.cuh).

// How a thread's consecutive elements of one operand lie in memory.
enum class Form {
  Absent,  // No memory. An input is then a constant.
  Splat,   // One element is broadcast to the whole pack.
  Dense,
  Unaligned,  // Dense, but a pack may start at any element. Only for inputs in packs of eight.
};

struct KernelOperand {
  union {
    char* data;
    float constant32;
    double constant64;
  };
  DType dtype;
  Form form;
};

// Division by a run-time constant as a multiplication, for dividends below 2^31.
struct IntDivider {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;

  static IntDivider of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    return {value, uint32_t((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }
};

// How many dimensions an offset calculator takes. The map kernels of single elements take all that
// a 32-bit count can have, since splitting would double the launches for each further one.
constexpr int kUsualAxes = 6;
constexpr int kAllAxes = 31;

// Turns a flat index into a 32-bit byte offset for each operand.
template <int kOperands, int kAxes>
struct OffsetCalculator {
  struct Axis {
    IntDivider size;
    uint32_t stride[kOperands];
  };
  uint32_t count;
  int inner_axes;
  uint32_t outer_stride[kOperands];  // The outermost axis needs no division.
  Axis axis[kAxes - 1];
};

// What every kernel's arguments begin with. Its operands are a plan's slots without the gaps.
template <int kOperands, int kAxes = kUsualAxes>
struct KernelArguments {
  static_assert(kOperands <= slot::kCount, "a plan has too few slots for this kernel");

  bool launch_dependents;
  bool swapped;        // Of interleaved operands, the first input is the odd one.
  uint8_t activation;  // Its row of the table, for a kernel that serves several.
  Precision precision;
  Options<float> options32;
  KernelOperand operand[kOperands];
  OffsetCalculator<kOperands, kAxes> offset_calc;
  Options<double> options64;
};

// The offset calculator counts rows. Threads find their own way along a row.
template <int kOperands>
struct RowWalk {
  KernelArguments<kOperands> map;
  int64_t width;
  int64_t stride[kOperands];
};

}  // namespace fusewise::cuda
