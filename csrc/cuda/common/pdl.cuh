// Programmatic dependent launch: from sm_90 on, a kernel starts while the one before it still runs,
// and must wait for that one before it touches global memory that that one may write.
#pragma once

#include <cstddef>

#include "cuda/common/arguments.h"
#include "math/common/inline.h"

namespace fusewise::cuda {

// Until the kernel before has ended. With `launch_dependents`, the next one may then be launched.
FUSEWISE_INLINE void wait_for_inputs([[maybe_unused]] bool launch_dependents) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (launch_dependents) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Brings the bytes [kBegin, kEnd) of a kernel's arguments into the constant caches, of which there
// is one for fixed addresses and one for computed ones.
template <int kBegin, int kEnd>
FUSEWISE_INLINE uint32_t touch(const void* args) {
  constexpr int kLineBytes = 64;
  uint32_t seen = 0;
#pragma unroll
  for (int byte = kBegin; byte < kEnd + kLineBytes - 4; byte += kLineBytes) {
    const uint32_t* word = static_cast<const uint32_t*>(args) + min(byte, kEnd - 4) / 4;
    seen += word[0] - word[threadIdx.y];
  }
  return seen;
}

// Waits likewise, for `args` that begin with `head`, their KernelArguments. A short kernel loses up
// to a fifth of its time to the first read of each of their cache lines, so it reads them while it
// waits.
template <class Head, class Arguments>
FUSEWISE_INLINE void wait_for_inputs(const Head& head, [[maybe_unused]] const Arguments& args) {
  const bool launch_dependents = head.launch_dependents;
#if __CUDA_ARCH__ >= 900
  if (launch_dependents) {
    uint32_t seen = touch<0, offsetof(Head, offset_calc)>(&args);
    if constexpr (sizeof(Arguments) > sizeof(Head)) {
      seen += touch<sizeof(Head), sizeof(Arguments)>(&args);
    }
    // This keeps the reads, for the compiler does not know that threadIdx.y, and so `seen`, is 0.
    // With a branch it would take the warp for divergent ever after.
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p pmevent 0; }" ::"r"(seen));
  }
#endif
  wait_for_inputs(launch_dependents);
}

}  // namespace fusewise::cuda
