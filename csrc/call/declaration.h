// What an op declares about itself. Its schemas are written from this, and Python reads it too.
//
//   {.name = "bias_gelu",
//    .inputs = {{"x", Role::Data}, {"bias", Role::PerColumn}},
//    .options = "*, str approximate=\"none\", ScalarType? out_dtype=None",
//    .results = {kOut},
//    .reduction = kNoReduction,
//    .has_out = true}
#pragma once

#include <string>
#include <vector>

#include "math/common/roles.h"

namespace fusewise::ops {

// The axis along which a result depends on all of the data, so that it must not be sharded. It has
// no default, so that no op can leave it out.
struct Reduction {
  constexpr Reduction(int axis, bool keepdim) : axis(axis), keepdim(keepdim) {}

  int axis;      // Counted from the end, or 0 for none. 1 stands for all but the first.
  bool keepdim;  // Whether the results still have that axis.
};

constexpr Reduction kNoReduction{0, true};
constexpr Reduction kAlongRows{-1, true};
constexpr Reduction kWithinSamples{1, true};

struct Declaration {
  std::string name;
  std::vector<OperandInfo> inputs;
  std::string options;  // The other parameters, as in a schema.
  std::vector<OperandInfo> results;
  Reduction reduction;
  bool has_out = false;  // An overload `out`, with a keyword for each result.
  bool differentiable = true;
  // Whether the first two inputs may be a gate's, of which the first holds both if the second is
  // None.
  bool has_gate = false;
  // Whether it only calls other ops, and so needs no rules of its own for autograd, vmap or
  // DTensor.
  bool composite = false;
  bool last_input_by_keyword = false;  // Then `options` has no star of its own.
  std::string overload = {};
  std::string backward_of = {};  // Empty unless this is the backward op of the one named.

  [[nodiscard]] std::string schema(bool with_outs) const;
};

// Of every op that is registered, the private ones too.
const std::vector<const Declaration*>& declarations();

}  // namespace fusewise::ops
