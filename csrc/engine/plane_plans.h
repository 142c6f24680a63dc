// The plans of the ops that work on a batch of matrices: images, as positions by channels.
#pragma once

#include <utility>

#include "engine/plan.h"
#include "math/planes/plane_options.h"

namespace fusewise {

// The inputs have the first slots, and the sums those from kSum on.
namespace slot {
constexpr int kPlaneOutput = kSum - 1;
}

// A formula of math/planes/planes.h, over two dimensions and then the batch. Along a dimension of
// size 1 every stride is 0. With sums, each run of `slice_length` along `sum_dim` is added up.
struct PlanePlan : Plan {
  PlaneFormula plane_formula = {};
  PlaneOptions<double> plane_options;
  int64_t slice_length = 0;

  // The one of its two dimensions along which an operand's elements are nearer.
  [[nodiscard]] int dense_dim(int s) const {
    const int64_t along = dim[0].stride[s], across = dim[1].stride[s];
    return int(across != 0 && (along == 0 || across < along));
  }

  // Whether each of an operand's lines along dimension d starts at a multiple of 16 bytes.
  [[nodiscard]] bool has_aligned_lines(int s, int d) const {
    const auto first = int64_t(uintptr_t(operand[s].data));
    return (first | dim[1 - d].stride[s] | dim[2].stride[s]) % 16 == 0;
  }

  // The same plan, with dimension d first.
  [[nodiscard]] PlanePlan led_by(int d) const {
    PlanePlan turned = *this;
    if (d == 0) return turned;
    std::swap(turned.dim[0], turned.dim[1]);
    if (sum_dim >= 0) turned.sum_dim = 1 - sum_dim;
    return turned;
  }
};

// A value for each channel, and maybe for each sample. The strides are in bytes.
struct ChannelOperand : Operand {
  int64_t sample_stride = 0;
  int64_t channel_stride = 0;
};

// The step between GroupNorm's passes (group_steps.h). Its arrays are dense, and float64 at
// Precision::Double, else float32.
struct GroupPlan {
  enum Parameter : int { kWeight, kBias, kAddend, kScale, kShift, kParameters };
  // x is normalised as (x - centre) r + correction.
  enum Statistic : int { kCentre, kFactor, kOffset, kR, kCorrection, kStatistics };

  Direction direction = Direction::Forward;
  Precision precision = Precision::Full;
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t groups = 0;
  int64_t positions = 0;
  double eps = 0;
  ChannelOperand parameter[kParameters] = {};
  char* statistics = nullptr;  // [samples, kStatistics, channels]

  // [slices, 3, samples, channels]: GroupMoments', or in one slice GroupNormSums'.
  const char* sums = nullptr;
  int64_t slices = 1;
  int64_t slice_length = 0;

  char* line = nullptr;              // [2, samples, channels]: GroupNormBackward's last inputs.
  char* gradient[kParameters] = {};  // [samples, channels], or null where it is not wanted.
};

}  // namespace fusewise
