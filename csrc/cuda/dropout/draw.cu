#include <algorithm>

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/dropout/draw.h"

namespace fusewise::cuda {
namespace {

constexpr int kTorchsThreads = 256;  // Of a block.

struct DrawArguments {
  Draw draw;
  GeneratorState state;
  Draw* to;
};

__global__ void draw_kernel(const __grid_constant__ DrawArguments args) {
  wait_for_inputs(/*launch_dependents=*/true);
  const GeneratorState& state = args.state;
  Draw draw = args.draw;
  draw.seed = state.seed_on_device ? *state.seed_on_device : state.seed;
  draw.offset = state.offset + (state.offset_on_device ? *state.offset_on_device : 0);
  *args.to = draw;
}

// torch rounds a word to a float in (0, 1], and keeps the element if that is below the probability.
uint32_t first_dropped_word(float probability) {
  uint64_t word = 0;
  for (uint64_t bit = uint64_t{1} << 31; bit != 0; bit >>= 1) {
    if (float(word + bit - 1) * 0x1p-32F + 0x1p-33F < probability) word += bit;
  }
  return uint32_t(word);
}

}  // namespace

Draw plan_draw(int64_t elements, int element_bytes, double p) {
  const int64_t resident = int64_t{multiprocessors()} * (resident_threads() / kTorchsThreads);
  const int64_t blocks = std::min(ceil_div(elements, kTorchsThreads), resident);
  const auto probability = float(1 - p);
  return {0,
          0,
          first_dropped_word(probability),
          float(1.0 / probability),
          IntDivider::of(uint32_t(blocks * kTorchsThreads)),
          element_bytes == 2 ? 1U : 0U};
}

uint64_t words_of(const Draw& draw, int64_t elements) {
  return 4 * ceil_div(elements, 4 * int64_t{draw.threads.value});
}

void launch_draw(const Draw& draw, const GeneratorState& state, Draw* to, Stream stream) {
  const DrawArguments args{draw, state, to};
  launch(reinterpret_cast<const void*>(draw_kernel), Grid{1, 1, 1}, &args, stream);
}

}  // namespace fusewise::cuda
