// What an engine is asked to do: a formula, an iteration space, and pointers with strides.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "math/common/options.h"

namespace fusewise {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Short is float32 arithmetic with approximations that suit 16-bit data. The dtypes alone
// decide it, never the layout, so an element has the same bits on every path.
enum class Precision { Short, Full, Double };

// The places of a map's operands. Bias i is added to input i. Output i is stored, or added up into
// sum i, or both. The other engines' places are in row_plans.h.
namespace slot {
constexpr int kInput = 0;
constexpr int kBias = 4;
constexpr int kOutput = 6;
constexpr int kSum = 9;
constexpr int kCount = 12;
}  // namespace slot

// How many tensors one plan may add up.
constexpr int kMostSums = 4;

struct Operand {
  char* data = nullptr;  // If null, an input is `constant` and anything else is absent.
  DType dtype = DType::Float32;
  double constant = 0;
};

struct Dim {
  int64_t size;
  int64_t stride[slot::kCount];  // In bytes.
};

// Dimensions of size 1 are left out, so no tensor has more.
constexpr int kMaxRank = 64;

struct Plan {
  FormulaId formula;
  Direction direction = Direction::Forward;
  Precision precision = Precision::Full;
  Options<double> options;
  Operand operand[slot::kCount];
  int rank = 0;
  Dim dim[kMaxRank];  // Innermost first.

  // With sums, `sum_dim` is cut into `slices` runs and each run is added up. A sum's stride along
  // it is the distance between two runs' results.
  int sum_dim = -1;
  int64_t slices = 1;

  [[nodiscard]] bool has(int slot) const { return operand[slot].data != nullptr; }

  [[nodiscard]] int64_t elements() const {
    int64_t count = 1;
    for (int d = 0; d < rank; ++d) count *= dim[d].size;
    return count;
  }
};

// Whether the operands in `first` and the next slot alternate along the innermost dimension.
enum class Pairing : uint8_t { None, InOrder, Swapped };

// The pairing of the first two inputs, if the pairs that begin at `others` are absent or share it.
Pairing pairing_of(const Plan& plan, std::initializer_list<int> others);

// The same for a map, with its biases and gradients.
Pairing pairing_of(const Plan& plan);

// The second pass of a sum: result[k] = the sum over s of partials[s * count + k].
struct PartialSums {
  const char* partials;  // float64 at Precision::Double, else float32.
  int64_t slices;
  int64_t count;
  Operand result;
};

}  // namespace fusewise
