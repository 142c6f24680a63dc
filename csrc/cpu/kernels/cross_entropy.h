// Cross-entropy: a pass for a row's maximum and one, from cache, for its sums. Backward is one
// pass.
#pragma once

#include "cpu/simd/columns.h"
#include "math/loss/cross_entropy.h"

namespace fusewise::cpu::FUSEWISE_ISA {

// Of a dense operand, or 1 if it is absent.
template <class S>
FUSEWISE_INLINE S weight_at(const BlockOperand& weights, int64_t index) {
  return weights.data ? reinterpret_cast<const S*>(weights.data)[index] : 1;
}

template <class Lanes, class M>
class LossLoop {
 public:
  // The op has checked the targets.
  static void run(const Block& block, const LossPlan& plan) {
    LossLoop loop(block, plan);
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t target = *loop.template at<int64_t>(slot::kTarget, row);
      S* const statistics = loop.template at<S>(slot::kStatistics, row);
      S& value = *loop.template at<S>(slot::kRowLoss, row);
      loop.logits_.begin_reading_row();
      if (plan.direction == Direction::Backward) {
        loop.backward(target, statistics, value);
      } else {
        value = loop.forward(target, statistics);
        if (plan.has(slot::kArgmax)) *loop.template at<int64_t>(slot::kArgmax, row) = loop.argmax();
      }
      loop.logits_.next_row();
      loop.gradient_.next_row();
    }
  }

 private:
  using V = typename Lanes::V;
  using S = typename Lanes::Scalar;
  using Softmax = math::Softmax<V>;
  using Gradient = math::LossGradient<V>;
  static constexpr int64_t kRun = tuning::kRowRunVectors * Lanes::kCount;

  FUSEWISE_INLINE LossLoop(const Block& block, const LossPlan& plan)
      : block_(block),
        logits_(block.operand[slot::kLogits]),
        gradient_(block.operand[slot::kLogitsGradient]),
        weights_(block.operand[slot::kClassWeight]),
        options_(plan.loss_options.as<S>()),
        per_class_(1 / double(block.columns)),
        whole_(logits_.takes_whole()) {
    weights_.begin_reading_row();
  }

  template <class T>
  [[nodiscard]] FUSEWISE_INLINE T* at(int slot, int64_t row) const {
    return reinterpret_cast<T*>(block_.operand[slot].data + row * block_.operand[slot].row_stride);
  }

  [[nodiscard]] FUSEWISE_INLINE math::RowWeights<V> weights_for(int64_t target) const {
    return {V(weight_at<S>(block_.operand[slot::kClassWeight], target)),
            V(weight_at<S>(block_.operand[slot::kMeanWeight], 0))};
  }

  FUSEWISE_INLINE S forward(int64_t target, S* statistics) const {
    statistics[0] = statistics[1] = 0;
    if (target == options_.ignore_index) return 0;
    const V top = math::capped<M>(V(maximum()), options_);
    double totals[2] = {};
    for (int64_t run = 0; run < block_.columns; run += kRun) {
      V sums[2] = {V(0), V(0)};
      FUSEWISE_FOR_VECTORS(Lanes, run, std::min(run + kRun, block_.columns), whole_, add_terms, top,
                           sums);
      FUSEWISE_EACH(s, 2) totals[s] += Lanes::sum(sums[s]);
    }
    statistics[0] = Lanes::first(top);
    statistics[1] = S(std::log(totals[0]));
    const V z = math::capped<M>(logits_.template read<false>(target, 1), options_);
    const Softmax softmax{top, V(statistics[1])};
    return Lanes::first(softmax.loss(z, V(totals[1]), per_class_, weights_for(target), options_));
  }

  [[nodiscard]] FUSEWISE_INLINE S maximum() const {
    V tops(-math::kInfinity);
    FUSEWISE_FOR_VECTORS(Lanes, 0, block_.columns, whole_, raise, tops);
    S lanes[Lanes::kCount];
    std::memcpy(lanes, &tops, sizeof(V));
    S top = lanes[0];
    for (const S lane : lanes) top = lane > top ? lane : top;
    return top;
  }

  template <bool kWhole>
  FUSEWISE_INLINE void raise(int64_t first, int64_t count, V& tops) const {
    using math::clamp_min;
    const V x = logits_.template read<kWhole>(first, count);
    tops = clamp_min(tops, kWhole ? x : Lanes::head(x, count, tops));
  }

  // Vectors find the run that has it, and only that run is searched one by one.
  [[nodiscard]] FUSEWISE_OUTLINE int64_t argmax() const {
    math::Argmax<S> best_run;
    S lanes[Lanes::kCount];
    for (int64_t run = 0; run < block_.columns; run += kRun) {
      V tops(-math::kInfinity);
      FUSEWISE_FOR_VECTORS(Lanes, run, std::min(run + kRun, block_.columns), whole_,
                           raise_keeping_nan, tops);
      std::memcpy(lanes, &tops, sizeof(V));
      for (const S lane : lanes) best_run.offer(lane, run);
    }
    math::Argmax<S> best;
    const int64_t end = std::min(best_run.index + kRun, block_.columns);
    for (int64_t first = best_run.index; first < end; first += Lanes::kCount) {
      const int64_t count = std::min<int64_t>(Lanes::kCount, end - first);
      const V x = logits_.template read<false>(first, count);
      std::memcpy(lanes, &x, sizeof(V));
      for (int64_t i = 0; i < count; ++i) best.offer(lanes[i], first + i);
    }
    return best.index;
  }

  template <bool kWhole>
  FUSEWISE_INLINE void raise_keeping_nan(int64_t first, int64_t count, V& tops) const {
    using math::larger;
    const V x = logits_.template read<kWhole>(first, count);
    tops = larger(tops, kWhole ? x : Lanes::head(x, count, tops));
  }

  template <bool kWhole>
  FUSEWISE_INLINE void add_terms(int64_t first, int64_t count, V top, V* sums) const {
    const V z = math::capped<M>(logits_.template read<kWhole>(first, count), options_);
    const V terms[] = {M::exp_factor(z - top), z * weights_.template read<kWhole>(first, count)};
    FUSEWISE_EACH(s, 2)
      sums[s] = sums[s] + (kWhole ? terms[s] : Lanes::head(terms[s], count, V(0)));
  }

  FUSEWISE_INLINE void backward(int64_t target, const S* statistics, S grad) const {
    if (target == options_.ignore_index) {
      const DType dtype = block_.operand[slot::kLogitsGradient].dtype;
      std::memset(gradient_.data(), 0, block_.columns * size_of(dtype));
      return;
    }
    const math::RowWeights<V> weights = weights_for(target);
    const Gradient gradient({V(statistics[0]), V(statistics[1])}, V(grad), per_class_, weights,
                            options_);
    // The gradient may take the logits' place.
    const V of_target = logits_.template read<false>(target, 1);
    FUSEWISE_FOR_VECTORS(Lanes, 0, block_.columns, whole_, emit, gradient);
    gradient_.template write<false>(
        target, 1, gradient.template of<M>(of_target, V(1), weights.of_target, options_));
  }

  template <bool kWhole>
  FUSEWISE_INLINE void emit(int64_t first, int64_t count, const Gradient& gradient) const {
    const V x = logits_.template read<kWhole>(first, count);
    const V weight = weights_.template read<kWhole>(first, count);
    gradient_.template write<kWhole>(first, count,
                                     gradient.template of<M>(x, V(0), weight, options_));
  }

  const Block& block_;
  Cursor<Lanes> logits_;
  Cursor<Lanes> gradient_;
  Cursor<Lanes> weights_;
  LossOptions<S> options_;
  V per_class_;
  bool whole_;
};

// Few classes would waste most of a vector, so each lane takes a row of its own.
template <class M, class FullMath>
class NarrowLossLoop {
 public:
  static void run(const Block& block, const LossPlan& plan) {
    for (int64_t first = 0; first < block.rows; first += kWidth) {
      NarrowLossLoop rows(block, plan, first);
      if (plan.direction == Direction::Backward) {
        rows.backward();
      } else {
        if (plan.has(slot::kArgmax)) rows.write_argmax(block.operand[slot::kArgmax]);
        rows.forward();
      }
    }
  }

 private:
  using Softmax = math::Softmax<Vec>;
  static constexpr float kIgnored = -1;

  FUSEWISE_INLINE NarrowLossLoop(const Block& block, const LossPlan& plan, int64_t first)
      : block_(block),
        first_(first),
        count_(std::min<int64_t>(kWidth, block.rows - first)),
        options_(plan.loss_options.as<float>()),
        per_class_(1 / double(block.columns)) {
    rows_of(slot::kLogits, block.columns).read(logits_);
    const BlockOperand& operand = block.operand[slot::kTarget];
    float targets[kWidth] = {};
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t target =
          *reinterpret_cast<const int64_t*>(operand.data + (first + i) * operand.row_stride);
      targets[i] = target == options_.ignore_index ? kIgnored : float(target);
    }
    std::memcpy(&target_, targets, sizeof(Vec));
  }

  [[nodiscard]] FUSEWISE_INLINE NarrowRows rows_of(int slot, int64_t columns) const {
    return {block_.operand[slot], columns, first_, count_};
  }

  [[nodiscard]] FUSEWISE_INLINE Vec if_counted(Vec x) const {
    return select(target_ == Vec(kIgnored), Vec(0), x);
  }

  [[nodiscard]] FUSEWISE_INLINE Vec if_target(int64_t column, Vec x, Vec otherwise) const {
    return select(target_ == Vec(double(column)), x, otherwise);
  }

  [[nodiscard]] FUSEWISE_INLINE Vec weight_of(int64_t column) const {
    return Vec(weight_at<float>(block_.operand[slot::kClassWeight], column));
  }

  [[nodiscard]] FUSEWISE_INLINE math::RowWeights<Vec> weights() const {
    Vec of_target(1);
    for (int64_t column = 0; options_.weighted && column < block_.columns; ++column) {
      of_target = if_target(column, weight_of(column), of_target);
    }
    return {of_target, Vec(weight_at<float>(block_.operand[slot::kMeanWeight], 0))};
  }

  FUSEWISE_OUTLINE void write_argmax(const BlockOperand& to) const {
    math::Argmax<float> best[kWidth];
    for (int64_t column = 0; column < block_.columns; ++column) {
      float lanes[kWidth];
      std::memcpy(lanes, &logits_[column], sizeof(Vec));
      for (int64_t i = 0; i < count_; ++i) best[i].offer(lanes[i], column);
    }
    for (int64_t i = 0; i < count_; ++i) {
      *reinterpret_cast<int64_t*>(to.data + (first_ + i) * to.row_stride) = best[i].index;
    }
  }

  FUSEWISE_INLINE void forward() {
    Vec top(-math::kInfinity), of_target(0), total(0), sum(0);
    for (int64_t column = 0; column < block_.columns; ++column) {
      const Vec z = logits_[column] = math::capped<M>(logits_[column], options_);
      top = clamp_min(top, z);
      of_target = if_target(column, z, of_target);
      total = total + z * weight_of(column);
    }
    for (int64_t column = 0; column < block_.columns; ++column) {
      sum = sum + M::exp_factor(logits_[column] - top);
    }
    const Softmax softmax{top, FullMath::log(sum)};
    const Vec loss = if_counted(softmax.loss(of_target, total, per_class_, weights(), options_));
    const Vec statistics[] = {if_counted(softmax.top), if_counted(softmax.log_sum)};
    rows_of(slot::kRowLoss, 1).write(&loss);
    rows_of(slot::kStatistics, 2).write(statistics);
  }

  FUSEWISE_INLINE void backward() {
    Vec grad, statistics[2];
    rows_of(slot::kRowLoss, 1).read(&grad);
    rows_of(slot::kStatistics, 2).read(statistics);
    const math::LossGradient<Vec> gradient({statistics[0], statistics[1]}, grad, per_class_,
                                           weights(), options_);
    for (int64_t column = 0; column < block_.columns; ++column) {
      logits_[column] = if_counted(gradient.of<M>(
          logits_[column], if_target(column, Vec(1), Vec(0)), weight_of(column), options_));
    }
    rows_of(slot::kLogitsGradient, block_.columns).write(logits_);
  }

  const Block& block_;
  int64_t first_;
  int64_t count_;
  LossOptions<float> options_;
  Vec per_class_;
  Vec target_;
  Vec logits_[tuning::kNarrowLossRow];
};

template <class Lanes, class M, class FullMath>
void run_loss_with(const Block& block, const LossPlan& plan) {
  if constexpr (Lanes::kCount > 1) {
    if (block.columns <= tuning::kNarrowLossRow)
      return NarrowLossLoop<M, FullMath>::run(block, plan);
  }
  LossLoop<Lanes, M>::run(block, plan);
}

template <class Lanes, class FullMath>
void run_loss(const Block& block, const LossPlan& plan) {
  size_of(block.operand[slot::kLogits].dtype) == 2
      ? run_loss_with<Lanes, typename FullMath::Cheaper, FullMath>(block, plan)
      : run_loss_with<Lanes, FullMath, FullMath>(block, plan);
}

}  // namespace fusewise::cpu::FUSEWISE_ISA
