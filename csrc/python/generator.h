// Keeps a capture that draws no random numbers from stopping the threads that do.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <optional>

namespace fusewise::python {

// Whether each capture marks the default generator's state as its own, as in torch 2.11. Other
// threads then get an error for a draw.
template <class State = at::CUDAGeneratorState>
constexpr bool kCaptureTakesGenerator = requires(State state) { state.capturing_; };

// The capture gets a copy of the state. Each draw takes the same mutex, so none meets the copy. The
// caller keeps the GIL throughout, since another thread may hold it while it waits for the mutex.
inline void begin_without_generator(at::cuda::CUDAGraph& graph,
                                    std::optional<c10::MempoolId_t> pool, at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::Generator state = generator.graphsafe_get_state();
  const auto restore = c10::make_scope_exit([&] { generator.graphsafe_set_state(state); });
  generator.graphsafe_set_state(generator.clone());
  graph.capture_begin(pool.value_or(c10::MempoolId_t{}), cudaStreamCaptureModeRelaxed);
}

}  // namespace fusewise::python
