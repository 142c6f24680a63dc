#include "cuda/common/launch.h"

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "cuda/common/capture.h"
#include "cuda/engine.h"
#include "cuda/tuning.h"

namespace fusewise::cuda {
namespace {

constexpr size_t kUsualSharedBytes = 48 << 10;  // A kernel must ask for more.
// The most static shared memory in any kernel that also has dynamic shared memory.
constexpr size_t kStaticSharedBytes = 2 << 10;

std::atomic<bool> pdl_allowed = true;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next unrelated call would report it again.
  std::string message = std::string("fusewise: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall fusewise with this GPU visible, or named in TORCH_CUDA_ARCH_LIST.";
  }
  throw std::runtime_error(message);
}

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

}  // namespace

int ptx_version(const void* kernel) {
  constexpr int kMostDevices = 128;  // torch's device index is a signed byte.
  static std::atomic<int> versions[kMostDevices];
  int device = 0;
  check(cudaGetDevice(&device));
  if (versions[device].load(std::memory_order_relaxed) == 0) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    versions[device].store(attributes.ptxVersion, std::memory_order_relaxed);
  }
  return versions[device].load(std::memory_order_relaxed);
}

Stream new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void restart_capture(Stream stream) {
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(cudaStream_t(stream), &graph) == cudaSuccess) cudaGraphDestroy(graph);
  static_cast<void>(cudaGetLastError());
  check(cudaStreamBeginCapture(cudaStream_t(stream), cudaStreamCaptureModeRelaxed));
}

std::string toolkit_version() {
  return std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__);
}

std::vector<std::string> architectures() {
  std::vector<std::string> names;
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    names.push_back("sm_" + std::to_string(architecture / 10));
  }
  return names;
}

void allow_pdl(bool allowed) { pdl_allowed = allowed; }

bool Grid::launches_dependents() const {
  return pdl_allowed && blocks_x * blocks_y * blocks_z <= tuning::kLaunchDependentsBlocks;
}

int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

int resident_threads() { return attribute(cudaDevAttrMaxThreadsPerMultiProcessor); }

bool is_sm90() { return attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

void bind_context() {
  int device = 0;
  check(cudaGetDevice(&device));
  check(cudaSetDevice(device));
}

size_t most_shared_bytes() {
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
}

void fill_with_zeros(void* data, size_t bytes, Stream stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

void launch(const void* kernel, const Grid& grid, const void* parameter, Stream stream) {
  if (grid.shared_bytes + kStaticSharedBytes > kUsualSharedBytes) {
    // Always all that is left, so that threads do not undo each other's.
    cudaFuncAttributes own{};
    check(cudaFuncGetAttributes(&own, kernel));
    const int left = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(own.sharedSizeBytes);
    if (own.maxDynamicSharedSizeBytes != left) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, left));
    }
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks_x), unsigned(grid.blocks_y), unsigned(grid.blocks_z));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &overlap;
  config.numAttrs = pdl_allowed && ptx_version(kernel) >= 90 ? 1 : 0;
  void* parameters[] = {const_cast<void*>(parameter)};
  check(cudaLaunchKernelExC(&config, kernel, parameters));
}

}  // namespace fusewise::cuda
