// multi_add: each vector of the output adds up its terms in registers.
#pragma once

#include "cpu/simd/lanes.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class Lanes>
class WeightedSumLoop {
 public:
  static void run(const Block& block, const WeightedSumPlan& plan) {
    std::vector<Scalar> weights(plan.terms, 1);
    WeightedSumLoop loop{block.operand[slot::kInput], plan.term_stride[0], plan.terms,
                         weights.data(), Cursor<Lanes>(block.operand[slot::kOutput])};
    const BlockOperand& given = block.operand[slot::kInput + 1];
    const bool whole = loop.x.stride == size_of(loop.x.dtype) && loop.output.takes_whole();
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int64_t k = 0; given.data && k < plan.terms; ++k) {
        const char* from = given.data + row * given.row_stride + k * plan.term_stride[1];
        weights[k] = Lanes::first(Lanes::gather(from, given.dtype, 0, 1));
      }
      FUSEWISE_FOR_VECTORS(Lanes, 0, block.columns, whole, loop.template step);
      loop.x.data += loop.x.row_stride;
      loop.output.next_row();
    }
  }

  using V = typename Lanes::V;
  using Scalar = typename Lanes::Scalar;

  template <bool kWhole>
  FUSEWISE_INLINE void step(int64_t first, int64_t count) const {
    V sum(0);
    for (int64_t run = 0; run < terms; run += tuning::kWeightedSumRun) {
      V part(0);
      for (int64_t k = run; k < std::min(run + tuning::kWeightedSumRun, terms); ++k) {
        const char* term = x.data + k * term_stride;
        if constexpr (kWhole) {
          part = fma(Lanes::load(term, x.dtype, first), V(weights[k]), part);
          prefetch<DType::Float32>(term + first * x.stride + tuning::kWeightedSumAheadBytes);
        } else {
          part = fma(Lanes::gather(term + first * x.stride, x.dtype, x.stride, count),
                     V(weights[k]), part);
        }
      }
      sum = sum + part;
    }
    output.template write<kWhole>(first, count, sum);
  }

  BlockOperand x;
  int64_t term_stride;
  int64_t terms;
  const Scalar* weights;
  Cursor<Lanes> output;
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
