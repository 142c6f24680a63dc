// A digest of all that a call can depend on: its arguments, or the attributes of a module and its
// submodules. A CUDA graph may stand for a call only while both digests stay the same.
//
// It goes by value and holds no references, so it keeps nothing alive, and a state that returns
// has its old digest again. It is in C++ because it runs before every replay.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace fusewise::python {

// What to do with particular attributes of a module. Names are given by their hashes.
struct ModuleRules {
  pybind11::type module;  // nn.Module.
  pybind11::type ours;    // Instances of this, and their methods, do not count.
  pybind11::type handle;  // Nor do those of this, whose class changes with every new hook.
  std::vector<Py_hash_t> ignored;
  std::vector<Py_hash_t> vetted;  // Their values, unless empty, go to `objection`.
  pybind11::object objection;     // Gives a reason or None for a submodule, a name and its value.
};

// Both give the digest, the tensors that lie on a device of this type, and that device or None. In
// place of all three, a string says what cannot be compared.
pybind11::object fingerprint_of_arguments(pybind11::handle arguments,
                                          const std::string& device_type);
pybind11::object fingerprint_of_module(pybind11::handle module, const std::string& device_type,
                                       const ModuleRules& rules);

}  // namespace fusewise::python
