#pragma once

#include "call/op.h"

namespace fusewise::ops {

// Which arguments require a gradient: none while grad mode is off.
InputMask needing_gradients(Args args);
InputMask having_tangents(Args args);

// Runs `kernel`, and puts its results into the autograd graph.
Tensors record(const PublicOp& op, const Call& call, InputMask output_mask, bool tangents,
               c10::function_ref<Tensors()> kernel);

}  // namespace fusewise::ops
