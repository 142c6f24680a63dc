#pragma once

#ifdef __CUDACC__
#define FUSEWISE_INLINE __device__ __forceinline__
#define FUSEWISE_OUTLINE __device__ __noinline__
#else
#define FUSEWISE_INLINE inline __attribute__((always_inline))
#define FUSEWISE_OUTLINE __attribute__((noinline))
#endif
