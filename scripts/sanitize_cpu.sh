#!/usr/bin/env bash
# Runs the CPU tests under AddressSanitizer and UBSan. It needs g++. Arguments go to pytest.
#
# The default is 30 cases of each test function. `--sample 0` runs every case.
source "$(dirname "$0")/common.sh"

choose_python
pip_install 'setuptools>=77' ninja numpy expecttest hypothesis pytest pytest-xdist

# Built in a copy, so that the installed library stays as it is.
copy=$PWD/build/sanitized
rm -rf "$copy/csrc" "$copy/python"
mkdir -p "$copy"
tar --create --exclude='*.so' csrc python setup.py pyproject.toml README.md | tar --extract -C "$copy"
echo "Building in $copy"
(cd "$copy" && FUSEWISE_SANITIZE=1 FUSEWISE_CUDA=0 "$PYTHON" setup.py --quiet build_ext --inplace)
ldd "$copy"/python/fusewise/_C*.so | grep libasan >/dev/null ||
  { echo "The library was built without the sanitizers" >&2; exit 1; }

export PYTHONPATH=$copy/python
# Python and torch keep memory until exit by design. CUDA's driver maps into the shadow gap.
export ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0
export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1
# Python is not instrumented, so the runtime has to load first, and it must find C++'s `throw`.
runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
# A report ends the process, and would be lost with pytest's usual capture.
LD_PRELOAD=$runtime exec "$PYTHON" -m pytest "${KERNEL_TESTS[@]}" "${ALL_CORES[@]}" --sample 30 \
  --capture=sys -m 'not cuda and not huge and not compiles' "$@"
