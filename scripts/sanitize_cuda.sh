#!/usr/bin/env bash
# Runs a sample of the GPU tests under compute-sanitizer, on the build that is installed.
#
#   scripts/sanitize_cuda.sh [memcheck] [racecheck] [initcheck] [pytest arguments]
#
# The default is all three tools, on 6 cases of each test function. `--sample 0` runs every case.
source "$(dirname "$0")/common.sh"

tools=()
while [[ ${1:-} =~ ^(memcheck|racecheck|initcheck|synccheck)$ ]]; do
  tools+=("$1")
  shift
done
((${#tools[@]})) || tools=(memcheck racecheck initcheck)

command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on PATH" >&2; exit 2; }
choose_python

# The caching allocator would hide overruns and stale reads inside its large blocks.
# Without it, CUDA graphs cannot be captured and memory use cannot be counted.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# For the tests that need the profiler.
export UNDER_SANITIZER=1

# On Hopper, racecheck with a kernel filter crashes in cuBLAS, and initcheck does not see its stores.
without_cublas='(not models or the_sort) and not (checkpointing or consumers or cublas or fp8.py or fuzzed_products or gated_linear)'

failed=()
for tool in "${tools[@]}"; do
  echo "== $tool"
  # API errors are off: ours raise, and CUDA's Python bindings cause some as they load.
  # Checking torch's own kernels is slow, but initcheck has to see what they write.
  only_ours=(--kernel-name kns=fusewise)
  [[ $tool != initcheck ]] || only_ours=()
  wanted='not graph and not test_memory'
  [[ $tool == memcheck ]] || wanted+=" and $without_cublas"
  # In one process: pytest's workers can hang as they attach to the sanitizer.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 20 --target-processes all \
    --report-api-errors no \
    "${only_ours[@]}" "$PYTHON" -m pytest "${KERNEL_TESTS[@]}" --sample 6 \
    -m 'cuda and not huge and not compiles' -k "$wanted" "$@" || failed+=("$tool")
done
fail_if_any "${failed[@]}"
