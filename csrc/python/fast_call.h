// A cheaper way from Python to the dispatcher. torch's parser builds a Python string for every
// argument of a schema that is not given by position, which costs more than the rest of a call.
#pragma once

#include <ATen/core/stack.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <vector>

namespace fusewise::python {

// A function that calls the first of the op's overloads that its arguments fit with no conversion.
// Every other call goes to `general`: subclasses, __torch_function__ modes, tracing, conversions
// and all mistakes.
pybind11::object fast_call(const std::string& op, const std::vector<std::string>& overloads,
                           pybind11::object general);

// The op's keyword-only arguments, with defaults for those that are not given. It is empty if one
// is unknown, or would need a conversion.
std::optional<torch::jit::Stack> parse_options(const std::string& op, const pybind11::dict& given);

}  // namespace fusewise::python
