// What the host passes to a kernel.
#pragma once

#include <cstdint>

#include "engine/plan.h"

namespace fusewise::cuda {

constexpr int kWarp = 32;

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

constexpr int kMaxAxes = 6;

// Turns a flat index into a 32-bit byte offset for each operand.
struct OffsetCalculator {
  struct Axis {
    IntDivider size;
    uint32_t stride[slot::kCount];
  };
  uint32_t count;
  int inner_axes;
  uint32_t outer_stride[slot::kCount];  // The outermost axis needs no division.
  Axis axis[kMaxAxes - 1];
};

// A kernel's operands are a plan's slots without the gaps: inputs, biases, outputs, sums.
struct MapArguments {
  bool launch_dependents;
  bool swapped;  // Of interleaved operands, the first input is the odd one.
  Precision precision;
  Options<float> options32;
  KernelOperand operand[slot::kCount];
  OffsetCalculator offset_calc;
  Options<double> options64;
};

// The offset calculator leaves out the summed dimension, along which a thread walks in packs.
struct SumArguments {
  MapArguments map;
  int64_t length;
  int64_t slice_length;
  int64_t step[slot::kCount];  // For a sum, from one slice to the next.
  uint32_t element_stride[slot::kCount];

  int lanes;  // Threads of a block that share a sum.
  bool along_rows;
};

// The offset calculator counts rows. Threads find their own way along a row.
struct RowWalk {
  MapArguments map;
  int64_t width;
  int64_t stride[slot::kCount];
};

}  // namespace fusewise::cuda
