// multi_add: each vector of the output adds up its terms in registers.
#pragma once

#include "cpu/simd/lanes.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class Lanes>
class WeightedSumLoop {
 public:
  static void run(const Block& block, const WeightedSumPlan& plan) {
    WeightedSumLoop loop(block, plan);
    const bool whole = loop.is_dense_ && loop.output_.takes_whole();
    for (int64_t row = 0; row < block.rows; ++row) {
      loop.terms_ = plan.terms;
      loop.load_weights(block.operand[slot::kInput + 1], row, plan.term_stride[1]);
      if (plan.indexed_rows > 0) loop.load_indices(block.operand[slot::kInput + 2], row, plan);
      FUSEWISE_FOR_VECTORS(Lanes, 0, block.columns, whole, loop.template step);
      loop.x_.data += loop.x_.row_stride;
      loop.output_.next_row();
    }
  }

 private:
  using V = typename Lanes::V;
  using Scalar = typename Lanes::Scalar;

  FUSEWISE_INLINE WeightedSumLoop(const Block& block, const WeightedSumPlan& plan)
      : x_(block.operand[slot::kInput]),
        term_stride_(plan.term_stride[0]),
        terms_(plan.terms),
        is_dense_(x_.stride == size_of(x_.dtype)),
        end_(x_.data + (block.rows - 1) * x_.row_stride +
             ((plan.indexed_rows > 0 ? plan.indexed_rows : terms_) - 1) * term_stride_ +
             block.columns * x_.stride),
        output_(block.operand[slot::kOutput]) {
    std::fill_n(weights_, terms_, Scalar(1));
    for (int64_t k = 0; k < terms_; ++k) offsets_[k] = k * term_stride_;
  }

  // Drops the terms that add nothing.
  FUSEWISE_INLINE void load_indices(const BlockOperand& given, int64_t row,
                                    const WeightedSumPlan& plan) {
    terms_ = 0;
    for (int64_t k = 0; k < plan.terms; ++k) {
      const char* const from = given.data + row * given.row_stride + k * plan.term_stride[2];
      const int64_t index = *reinterpret_cast<const int64_t*>(from);
      if (index < 0 || index >= plan.indexed_rows) continue;
      weights_[terms_] = weights_[k];
      offsets_[terms_++] = index * term_stride_;
    }
  }

  FUSEWISE_INLINE void load_weights(const BlockOperand& given, int64_t row, int64_t stride) {
    for (int64_t k = 0; given.data && k < terms_; k += Lanes::kCount) {
      const V some = Lanes::gather(given.data + row * given.row_stride + k * stride, given.dtype,
                                   stride, std::min<int64_t>(Lanes::kCount, terms_ - k));
      std::memcpy(weights_ + k, &some, sizeof(V));
    }
  }

  template <bool kWhole>
  [[nodiscard]] FUSEWISE_INLINE V load_term(int64_t k, int64_t first, int64_t count) const {
    const char* const from = x_.data + offsets_[k] + first * x_.stride;
    if constexpr (kWhole) {
      prefetch<DType::Float32>(from + tuning::kWeightedSumAheadBytes);
      return Lanes::load(from, x_.dtype, 0);
    } else {
      if constexpr (Lanes::kCount > 1) {
        // Far cheaper than a gather. The lanes past `count` are dropped in the end.
        if (is_dense_ && end_ - from >= kWidth * x_.stride) return Lanes::load(from, x_.dtype, 0);
      }
      return Lanes::gather(from, x_.dtype, x_.stride, count);
    }
  }

  template <bool kWhole>
  FUSEWISE_INLINE void step(int64_t first, int64_t count) const {
    V sum(0);
    for (int64_t run = 0; run < terms_; run += tuning::kWeightedSumRun) {
      V part(0);
      for (int64_t k = run; k < std::min(run + tuning::kWeightedSumRun, terms_); ++k) {
        part = fma(load_term<kWhole>(k, first, count), V(weights_[k]), part);
      }
      sum = sum + part;
    }
    output_.template write<kWhole>(first, count, sum);
  }

  BlockOperand x_;
  int64_t term_stride_;
  int64_t terms_;
  bool is_dense_;
  const char* end_;  // Of the block's last term, so that all before it is inside x's storage.
  Cursor<Lanes> output_;
  int64_t offsets_[kMostTerms];
  Scalar weights_[kMostTerms + Lanes::kCount];
};

}  // namespace fusewise::cpu::FUSEWISE_ISA
