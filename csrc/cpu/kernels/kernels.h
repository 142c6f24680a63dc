// Instantiates every kernel for the instruction set that includes it.
#pragma once

#include "cpu/kernels/cross_entropy.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/planes.h"
#include "cpu/kernels/quant_stages.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/weighted_sum.h"

namespace fusewise::cpu::FUSEWISE_ISA {

template <class Lanes, class ShortMath, class FullMath>
constexpr Kernels kKernelsOver = {&MapTable<Lanes, ShortMath, FullMath>::find,
                                  &RowTable<Lanes, FullMath>::find,
                                  &WeightedSumLoop<Lanes>::run,
                                  &Dequantise::run,
                                  &Quantise<Lanes>::run,
                                  &run_loss<Lanes, FullMath>,
                                  &run_plane<Lanes, FullMath>};

using ShortMath = math::Approximate<Vec, math::Short>;
using FullMath = math::Approximate<Vec, math::Full>;

const Kernels kKernels = kKernelsOver<FloatLanes, ShortMath, FullMath>;

}  // namespace fusewise::cpu::FUSEWISE_ISA
