// Checked kernel launches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/engine.h"

namespace fusewise::cuda {

struct Grid {
  int64_t blocks_x;
  int64_t blocks_y;
  int threads;
  size_t shared_bytes = 0;
  int64_t blocks_z = 1;

  [[nodiscard]] bool launches_dependents() const;
};

// `kernel` takes one parameter, and calls wait_for_inputs() (pdl.cuh) before it touches global
// memory.
void launch(const void* kernel, const Grid& grid, const void* parameter, Stream stream);

int multiprocessors();   // Of the current device.
int resident_threads();  // That one of them holds.
bool is_sm90();

// Of the code that the current device runs, which is the same for all kernels. A new card may run
// PTX that was made for an old one, and so lacks its instructions.
int ptx_version(const void* kernel);

// For calls of the driver, which fail in a thread that has not yet run anything on its device.
void bind_context();

// The most dynamic shared memory that a block may have on the current device.
size_t most_shared_bytes();

void fill_with_zeros(void* data, size_t bytes, Stream stream);

constexpr int power_of_two_covering(int64_t n, int most) {
  int power = 1;
  while (power < n && power < most) power *= 2;
  return power;
}

}  // namespace fusewise::cuda
