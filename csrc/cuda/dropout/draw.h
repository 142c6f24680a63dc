// A dropout's mask, as the few numbers from which any kernel can make any part of it.
#pragma once

#include "cuda/common/arguments.h"
#include "engine/engine.h"

namespace fusewise::cuda {

// It repeats what torch's kernel does. That has `threads` threads, each with a Philox sequence of
// its own, which take packs of 16 bytes in turn and use one 32-bit word for each element.
struct Draw {
  uint64_t seed;
  uint64_t offset;     // In words.
  uint32_t threshold;  // An element stays if its word is below this.
  float scale;
  IntDivider threads;
  uint32_t pack_shift;  // A pack has 2^pack_shift quads of elements.
};

// While a graph is captured, the generator's seed and offset lie on the device.
struct GeneratorState {
  uint64_t seed;
  uint64_t offset;
  const int64_t* seed_on_device = nullptr;
  const int64_t* offset_on_device = nullptr;  // It adds to `offset`.
};

// For a tensor of so many elements, of which `element_bytes` is 2 or 4.
Draw plan_draw(int64_t elements, int element_bytes, double p);

// How far that moves the generator.
uint64_t words_of(const Draw& draw, int64_t elements);

void launch_draw(const Draw& draw, const GeneratorState& state, Draw* to, Stream stream);

// False if the plan is not one that dense_dropout.cu takes.
bool launch_dense_dropout(const PlanePlan& plan, Stream stream);

}  // namespace fusewise::cuda
