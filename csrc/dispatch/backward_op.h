// The private ops that compute gradients.
#pragma once

#include "dispatch/op.h"

namespace fusewise::ops {

// `_NAME_backward(Tensor? grad0, ..., PARAMETERS, int wanted)`. The parameters lose their defaults
// and their `*`, since DTensor's rules see positional arguments best.
Signature backward_signature(const Signature& forward, int grads, std::string_view parameters,
                             int results);

Stack backward_arguments(const Tensors& grads, Args parameters, InputMask output_mask);

// That the first `count` arguments are None, or float tensors of this shape.
void check_gradients(const Call& call, int count, c10::SymIntArrayRef shape);

// A schema cannot return an undefined tensor, so this puts an empty one in its place.
Tensors fill_unwanted(Tensors gradients, const Tensor& grad);

// The first that is given.
const Tensor& any_gradient(const Call& call, Args grads);

}  // namespace fusewise::ops
