#pragma once

#include "ops/op.h"

namespace fusewise::ops {

// None while grad mode is off.
InputMask needing_gradients(Args args);
InputMask having_tangents(Args args);

// Runs `kernel`, and puts its results into the autograd graph.
Tensors record(const PublicOp& op, const Call& call, InputMask wanted, bool tangents,
               c10::function_ref<Tensors()> kernel);

}  // namespace fusewise::ops
