// The plans of the ops that work along the last dimension. That is dim[0], whatever its size.
#pragma once

#include "engine/operands.h"
#include "engine/plan.h"

namespace fusewise {

// A formula of math/rows.h. Its inputs have the first slots, and its outputs follow them.
struct RowPlan : Plan {
  RowFormula row_formula = {};
  RowOptions<double> row_options;
  int first_output = 0;
  // A bit for each slot that takes column sums, as `slices` dense rows of partial sums. The engine
  // sets their strides.
  unsigned sum_slots = 0;
  char* scratch = nullptr;  // Of as many bytes as Engine::row_scratch_bytes() asks for.
};

// A quantising pipeline has no sums and one output, and reuses the other places.
namespace slot {
constexpr int kColumnScale = 2;  // One for each input.
constexpr int kScale = 7;
constexpr int kRowScale = 8;
constexpr int kShift = 9;
constexpr int kSmooth = 10;
}  // namespace slot

enum class Scaling : uint8_t { Given, ByGroup, ByRow };

// The forward of a unary or gated formula, between a load stage and a store stage. By group, the
// scale's stride along dim[0] leads from one group to the next.
struct QuantPlan : Plan {
  Scaling scaling = Scaling::Given;
  int group_size = 0;
  QuantOptions quant_options;

  [[nodiscard]] Pairing pairing() const {
    if (formula.family != Family::Gated) return Pairing::None;
    return pairing_of(*this, {slot::kBias, slot::kColumnScale});
  }
};

// A longer sum would lose accuracy, and leave a GPU's threads with too much each.
constexpr int64_t kMostTerms = 64;

// output = the sum over `terms` of input 0 times input 1, which is the same along a row.
struct WeightedSumPlan : Plan {
  int64_t terms = 0;
  int64_t term_stride[2] = {};
};

// The slots of a router. dim[0] runs over the experts, but the last two have k elements along it.
namespace slot {
constexpr int kLogits = kInput;
constexpr int kRouterBias = kInput + 1;
constexpr int kLogitsGradient = kOutput;
constexpr int kWeights = kOutput + 1;  // Backward reads their gradient here.
constexpr int kIndices = kOutput + 2;
}  // namespace slot

constexpr int kMostExperts = 1024;

struct RouterSizes {
  int k = 0;
  int groups = 1;
  int top_groups = 1;
};

struct RouterPlan : Plan {
  RouterSizes sizes;
  RowOptions<double> row_options;
};

}  // namespace fusewise
