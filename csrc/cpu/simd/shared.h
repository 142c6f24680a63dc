// Everything with inline functions that the instruction sets share. Their files include it before
// they change the target, because the linker keeps a single copy of each such function, and an
// AVX-512 copy would crash an older processor. What they include afterwards must live in their own
// namespace, or be a template over their own types.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/block.h"
#include "math/common/scalar.h"

#define FUSEWISE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FUSEWISE_TARGET_BEGIN(features) \
  FUSEWISE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FUSEWISE_TARGET_END FUSEWISE_PRAGMA(clang attribute pop)
#else
#define FUSEWISE_TARGET_BEGIN(features) FUSEWISE_PRAGMA(GCC target(features))
#define FUSEWISE_TARGET_END  // g++ instantiates templates at the end of the file.
#endif

// Unrolled early, so that small arrays of vectors become registers.
#define FUSEWISE_EACH(i, count) FUSEWISE_PRAGMA(GCC unroll 8) for (int i = 0; i < (count); ++i)
