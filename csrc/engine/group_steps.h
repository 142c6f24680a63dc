// What GroupNorm works out for one group of one sample between its passes, in float64.
//
// A team of threads shares the work. Each has `first` and `step` for its loops, `sum(x)` over all
// of them, and `load(data, dtype)`.
#pragma once

#include <cmath>

#include "engine/plane_plans.h"
#include "math/common/inline.h"

namespace fusewise {

template <class S, class Team>
class GroupSteps {
 public:
  FUSEWISE_INLINE GroupSteps(const GroupPlan& plan, int64_t index, Team team)
      : plan_(plan),
        team_(team),
        sample_(index / plan.groups),
        width_(plan.channels / plan.groups),
        begin_(index % plan.groups * width_),
        per_element_(1 / (double(width_) * double(plan.positions))) {}

  FUSEWISE_INLINE void run() { plan_.direction == Direction::Forward ? forward() : backward(); }

 private:
  using enum GroupPlan::Parameter;
  using enum GroupPlan::Statistic;

  // One slice of one channel.
  struct Part {
    double count;
    double mean;
    double squares;  // About its own mean.
  };

  [[nodiscard]] FUSEWISE_INLINE Part part(int64_t index) const {
    const int64_t slice = index / width_, c = begin_ + index % width_;
    const int64_t left = plan_.positions - slice * plan_.slice_length;
    const auto count = double(left < plan_.slice_length ? left : plan_.slice_length);
    const double deviation = sum(0, c, slice) / count;
    return {count, sum(2, c, slice) + deviation + parameter(kAddend, c),
            sum(1, c, slice) - deviation * deviation * count};
  }

  FUSEWISE_INLINE void forward() {
    const int64_t parts = width_ * plan_.slices;
    double mean = 0, variance = 0;
    for (int64_t i = team_.first; i < parts; i += team_.step) {
      const Part own = part(i);
      mean += own.count * own.mean;
    }
    mean = team_.sum(mean) / (double(width_) * double(plan_.positions));
    for (int64_t i = team_.first; i < parts; i += team_.step) {
      const Part own = part(i);
      variance += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
    }
    variance = team_.sum(variance) * per_element_;
    const double r = 1 / sqrt((variance < 0 ? 0 : variance) + plan_.eps);

    for (int64_t c = begin_ + team_.first; c < begin_ + width_; c += team_.step) {
      const double centre = mean - parameter(kAddend, c), correction = (S(centre) - centre) * r;
      const double bias = parameter(kBias, c) * (1 + parameter(kScale, c)) + parameter(kShift, c);
      statistic(kCentre, c) = S(centre);
      statistic(kFactor, c) = S(r * gain(c));
      statistic(kOffset, c) = S(correction * gain(c) + bias);
      statistic(kR, c) = S(r);
      statistic(kCorrection, c) = S(correction);
    }
  }

  FUSEWISE_INLINE void backward() {
    double mean_grad = 0, mean_projection = 0;
    for (int64_t c = begin_ + team_.first; c < begin_ + width_; c += team_.step) {
      mean_grad += gain(c) * sum(0, c);
      mean_projection += gain(c) * projection(c);
    }
    mean_grad = team_.sum(mean_grad) * per_element_;
    mean_projection = team_.sum(mean_projection) * per_element_;

    for (int64_t c = begin_ + team_.first; c < begin_ + width_; c += team_.step) {
      const double r = statistic(kR, c), slope = -r * r * mean_projection;
      const double intercept = -r * (mean_grad + statistic(kCorrection, c) * mean_projection);
      const double total = sum(0, c), modulation = 1 + parameter(kScale, c);
      write(plan_.line, c, slope);
      write(plan_.line, plan_.samples * plan_.channels + c, intercept);
      write(plan_.gradient[kWeight], c, modulation * projection(c));
      write(plan_.gradient[kBias], c, modulation * total);
      write(
          plan_.gradient[kAddend], c,
          statistic(kFactor, c) * total + slope * sum(2, c) + intercept * double(plan_.positions));
      write(plan_.gradient[kScale], c,
            parameter(kWeight, c) * projection(c) + parameter(kBias, c) * total);
      write(plan_.gradient[kShift], c, total);
    }
  }

  // The sum of the gradient times the normalised x.
  [[nodiscard]] FUSEWISE_INLINE double projection(int64_t c) const {
    return statistic(kR, c) * sum(1, c) + statistic(kCorrection, c) * sum(0, c);
  }

  [[nodiscard]] FUSEWISE_INLINE double gain(int64_t c) const {
    return parameter(kWeight, c) * (1 + parameter(kScale, c));
  }

  [[nodiscard]] FUSEWISE_INLINE double parameter(int which, int64_t c) const {
    const ChannelOperand& given = plan_.parameter[which];
    if (given.data == nullptr) return given.constant;
    return team_.load(given.data + sample_ * given.sample_stride + c * given.channel_stride,
                      given.dtype);
  }

  [[nodiscard]] FUSEWISE_INLINE double sum(int which, int64_t c, int64_t slice = 0) const {
    const int64_t row = (slice * 3 + which) * plan_.samples + sample_;
    return reinterpret_cast<const S*>(plan_.sums)[row * plan_.channels + c];
  }

  [[nodiscard]] FUSEWISE_INLINE S& statistic(int which, int64_t c) const {
    const int64_t row = sample_ * kStatistics + which;
    return reinterpret_cast<S*>(plan_.statistics)[row * plan_.channels + c];
  }

  FUSEWISE_INLINE void write(char* to, int64_t c, double value) const {
    if (to != nullptr) reinterpret_cast<S*>(to)[sample_ * plan_.channels + c] = S(value);
  }

  const GroupPlan& plan_;
  Team team_;
  int64_t sample_;
  int64_t width_;  // The group's channels,
  int64_t begin_;  // and the first of them.
  double per_element_;
};

}  // namespace fusewise
