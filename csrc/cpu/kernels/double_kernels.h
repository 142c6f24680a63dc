// The same loops over one double at a time. Part of baseline.cpp, whose conversions it borrows.
#pragma once

#include "cpu/kernels/kernels.h"
#include "math/common/exact.h"

namespace fusewise::cpu::baseline {

struct DoubleLanes {
  using V = double;
  using Scalar = double;
  static constexpr int kCount = 1;

  static double gather(const char* from, DType dtype, int64_t stride, int64_t count) {
    if (dtype == DType::Float64) return *reinterpret_cast<const double*>(from);
    return FloatLanes::first(FloatLanes::gather(from, dtype, stride, count));
  }

  static void scatter(char* to, DType dtype, int64_t stride, int64_t count, double x) {
    if (dtype != DType::Float64) return FloatLanes::scatter(to, dtype, stride, count, Vec(x));
    *reinterpret_cast<double*>(to) = x;
  }

  static double first(double x) { return x; }
  static double head(double x, int64_t, double) { return x; }
  static double sum(double x) { return x; }
};

using DoubleMath = math::Exact<double, math::Libm>;

const Kernels kDoubleKernels = kKernelsOver<DoubleLanes, DoubleMath, DoubleMath>;

double load_double(const char* from, DType dtype) { return DoubleLanes::gather(from, dtype, 0, 1); }

void store_doubles(const Operand& to, int64_t first, const double* values, int64_t count) {
  const int64_t size = size_of(to.dtype);
  if (to.dtype == DType::Float64) {
    std::memcpy(to.data + first * size, values, count * size);
    return;
  }
  for (int64_t at = 0; at < count; at += kWidth) {
    const int64_t part = std::min<int64_t>(kWidth, count - at);
    float narrowed[kWidth] = {};
    std::copy_n(values + at, part, narrowed);
    const Vec x = FloatLanes::load(reinterpret_cast<const char*>(narrowed), DType::Float32, 0);
    FloatLanes::scatter(to.data + (first + at) * size, to.dtype, size, part, x);
  }
}

}  // namespace fusewise::cpu::baseline
