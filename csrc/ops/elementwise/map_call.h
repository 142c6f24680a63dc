// A checked call of an elementwise op: which argument feeds which input of the formula.
#pragma once

#include "ops/elementwise/keywords.h"
#include "tensor/device_context.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {

struct MapCall {
  const Call& call;
  FormulaId formula;
  Settings settings;
  int operands;      // The leading arguments, which broadcast against each other.
  int bias;          // The argument added to x first, or -1 if there is none.
  bool packed;       // x holds both inputs of a gate.
  int64_t dim = 0;   // Of the bias and the packing.
  Shape shape = {};  // Of the result.

  [[nodiscard]] int64_t rank() const { return int64_t(shape.size()); }
  [[nodiscard]] int arity() const { return packed ? 2 : operands; }

  // Which argument, or which half of a packed x, feeds the formula's input n.
  [[nodiscard]] int source(int n) const { return settings.swap ? 1 - n : n; }
  [[nodiscard]] int argument(int n) const { return packed ? 0 : source(n); }

  // A bit for each input of the formula that one of these arguments feeds.
  [[nodiscard]] unsigned fed_by(InputMask arguments) const;

  // A tensor shaped like an argument, as the formula's input n sees it.
  [[nodiscard]] View view(const Tensor& tensor, bool as_bias, int n) const;

  // Places the arguments that feed the inputs in `read`. `in_its_place` may give another tensor for
  // an argument.
  using Substitute = c10::function_ref<const Tensor*(const Tensor*)>;
  void place_inputs(const DeviceContext& context, PlanBuilder& builder, unsigned read,
                    Substitute in_its_place = {}) const;
};

// Makes the precision Short if the plan's inputs and stored outputs all have one 16-bit dtype. The
// dtypes alone decide, so that an element's bits do not depend on its tensor's layout.
void shorten_precision(Plan& plan);

class MapParser {
 public:
  MapParser(const Op& op, Settings preset, std::string_view parameter);

  // Checks the options, all dtypes, and the shapes of the data and of the first per-column input.
  [[nodiscard]] MapCall parse(const Call& call, Family family) const;

 private:
  void locate_dim(MapCall& map) const;

  Keywords keywords_;
  int per_column_;
  int dim_;
};

}  // namespace fusewise::ops
