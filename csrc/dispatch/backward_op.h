// The private ops that compute gradients.
#pragma once

#include "call/op.h"

namespace fusewise::ops {

// `_NAME_backward(INPUTS, OPTIONS, int wanted)`, where `wanted` is a bit mask of its results. The
// incoming gradients move to the front of the inputs. The options lose their defaults and their
// `*`, since DTensor's rules see positional arguments best.
Declaration backward_declaration(const Declaration& forward, std::vector<OperandInfo> inputs,
                                 std::string_view options, std::vector<OperandInfo> results);

Stack backward_arguments(const Tensors& grads, Args others, InputMask output_mask);

inline InputMask output_mask_of(const Call& call) { return InputMask(call.args.back().toInt()); }

// The input whose gradient result r is, if it is given and that gradient is wanted.
inline const Tensor* wanted_input(const Call& call, int r) {
  if (!has_bit(output_mask_of(call), r)) return nullptr;
  return call.tensor(call.op.position_of(call.op.result(r).name));
}

// A backward op's results, with undefined tensors in place of those that stand for nothing.
inline Tensors only_wanted(Tensors results, InputMask output_mask) {
  for (int r = 0; r < int(results.size()); ++r) {
    if (!has_bit(output_mask, r)) results[r].reset();
  }
  return results;
}

// The incoming gradients of a backward call, which are None or tensors.
Args incoming_gradients(const Call& call);

// The first incoming gradient that is given.
const Tensor& any_gradient(const Call& call);

// What backward calls for an op that is not differentiable. It raises only when it runs, so that a
// forward pass can be compiled.
Op& no_gradient();

}  // namespace fusewise::ops
