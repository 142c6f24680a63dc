#include "cpu/simd/isa.h"

#include <atomic>
#include <stdexcept>

namespace fusewise::cpu {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C and BMI2.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::kKernels});
  }
  if (has_avx2) found.push_back({"avx2", &avx2::kKernels});
#endif
  found.push_back({"baseline", &baseline::kKernels});
  return found;
}

const std::vector<Isa>& isas() {
  static const std::vector<Isa> available = detect();
  return available;
}

std::atomic<size_t> chosen = 0;

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas()) names.emplace_back(isa.name);
  return names;
}

std::string isa_in_use() { return isas()[chosen].name; }

void use_isa(const std::string& name) {
  std::string accepted;
  for (size_t i = 0; i < isas().size(); ++i) {
    if (name == isas()[i].name) {
      chosen = i;
      return;
    }
    accepted += std::string(i == 0 ? "" : ", ") + isas()[i].name;
  }
  throw std::invalid_argument("fusewise: FUSEWISE_CPU_ISA is '" + name +
                              "', but this processor runs only: " + accepted);
}

const Kernels& kernels_for(Precision precision) {
  return precision == Precision::Double ? baseline::kDoubleKernels : *isas()[chosen].kernels;
}

}  // namespace fusewise::cpu
