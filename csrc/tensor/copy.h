#pragma once

#include "tensor/device_context.h"

namespace fusewise::ops {

// `to.copy_(from)`. Between transposed floats, the map engine is several times as fast as ATen.
void copy_across(const DeviceContext& context, const Tensor& to, const Tensor& from);

}  // namespace fusewise::ops
