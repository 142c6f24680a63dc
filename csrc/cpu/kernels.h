// Instantiates every kernel for the instruction set that includes it.
#pragma once

#include "cpu/map.h"

namespace fusewise::cpu::FUSEWISE_ISA {

using ShortMath = math::Approximate<Vec, math::Short>;
using FullMath = math::Approximate<Vec, math::Full>;

const Kernels kKernels = {&MapTable<FloatLanes, ShortMath, FullMath>::find};

}  // namespace fusewise::cpu::FUSEWISE_ISA
