// The plans of the ops that work along the last dimension. That is dim[0], whatever its size.
#pragma once

#include <bit>

#include "engine/operands.h"
#include "engine/plan.h"

namespace fusewise {

// How rotary embedding pairs the first `columns` of a row: as neighbours, or as two halves.
struct RotaryPairs {
  int64_t columns = 0;
  bool interleaved = false;
};

constexpr int64_t kMostRowGroups = 65535;  // A grid's limit.

// The first output once more, in e4m3 with a scale for each row. Both are dense, and that output
// has 16 bits. An engine need not write them.
struct Fp8Copy {
  char* values;
  float* scales;
  int64_t rows_written = 0;
};

// A formula of math/rowwise/rows.h. Its inputs have the first slots, and its outputs follow them.
struct RowPlan : Plan {
  RowFormula row_formula = {};
  RowOptions<double> row_options;
  RotaryPairs pairs;
  int first_output = 0;
  // A bit for each slot that takes column sums: `slices` sets of partial sums, each of which has a
  // dense row for each group of rows. Their strides lead to a row's group in the first set. The
  // dimensions within a group come before the others.
  unsigned sum_slots = 0;
  char* scratch = nullptr;  // Of as many bytes as Engine::row_scratch_bytes() asks for.
  Fp8Copy* fp8 = nullptr;

  // The first dimension that leads from group to group, or the rank.
  [[nodiscard]] int first_group_dim() const {
    int d = sum_slots == 0 ? rank : 1;
    while (d < rank && dim[d].stride[std::countr_zero(sum_slots)] == 0) ++d;
    return d;
  }

  // Of this plan, or of a part of it.
  [[nodiscard]] int64_t groups_of(const Plan& part) const {
    int64_t groups = 1;
    for (int d = first_group_dim(); d < rank; ++d) groups *= part.dim[d].size;
    return groups;
  }

  [[nodiscard]] int64_t slice_elements() const { return groups_of(*this) * dim[0].size; }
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
  int64_t term_stride[3] = {};
  // If not 0, input 2 says for each term which of so many it is. Any other number adds nothing.
  int64_t indexed_rows = 0;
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

// The chosen experts' shares of a softmax are the softmax of their logits alone.
enum class Scoring : uint8_t { Sigmoid, SoftmaxOfChosen, SoftmaxOfAll };

struct RouterPlan : Plan {
  Scoring scoring = Scoring::Sigmoid;
  RouterSizes sizes;
  RowOptions<double> row_options;
};

// Sorts the pairs of a token and an expert by expert, and keeps their order otherwise. Those whose
// index is no expert come last.
struct ExpertSortPlan {
  const int64_t* indices;  // The expert of each pair.
  int64_t count;
  int64_t per_token;
  int64_t experts;
  int32_t* ends;    // For each expert, the place after its last pair.
  int64_t* places;  // For each pair, its place in the sorted order; -1 if it has no expert.
  int64_t* pairs;   // For each place, its pair
  int64_t* tokens;  // and that pair's token.
};

// The further slots of the loss. Rows of the gradient are dense, and on a GPU those of the logits.
namespace slot {
constexpr int kTarget = kInput + 1;
constexpr int kRowLoss = kInput + 2;     // Backward reads its gradient here.
constexpr int kStatistics = kInput + 3;  // The two numbers of math::Softmax.
// These two have the dtype of the loss, and the first is dense. Only smoothing needs the mean.
constexpr int kClassWeight = kInput + 4;
constexpr int kMeanWeight = kInput + 5;
constexpr int kArgmax = kLogitsGradient;  // Forward has no other use for it.
}  // namespace slot

struct LossPlan : Plan {
  LossOptions<double> loss_options;
};

}  // namespace fusewise
