// A key for all that the choice of a kernel may depend on, so that a choice can be remembered.
#pragma once

#include <pybind11/pybind11.h>

namespace fusewise::python {

// Bytes that hold the thread's modes, each tensor's dtype, device, sizes and strides, and the value
// of each number, dtype or tuple of these. It is None for any other operand, subclasses included.
pybind11::object signature(const pybind11::tuple& operands);

}  // namespace fusewise::python
