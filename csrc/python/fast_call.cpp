#include "python/fast_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <span>
#include <unordered_map>

namespace fusewise::python {
namespace {

namespace py = pybind11;
using c10::TypeKind;
using torch::jit::Stack;

// As Python's vectorcall passes them.
struct Given {
  std::span<PyObject* const> positional;
  PyObject* keyword_names;  // A tuple, or null. The values follow the positional ones.

  [[nodiscard]] size_t keywords() const {
    return keyword_names ? PyTuple_GET_SIZE(keyword_names) : 0;
  }

  // Python interns the names in source code, so another name is rare enough to count as unknown.
  [[nodiscard]] PyObject* keyword(PyObject* interned) const {
    for (size_t k = 0; k < keywords(); ++k) {
      if (PyTuple_GET_ITEM(keyword_names, k) == interned) {
        return positional.data()[positional.size() + k];
      }
    }
    return nullptr;
  }
};

std::optional<int64_t> integer_of(PyObject* value) {
  if (!PyLong_CheckExact(value)) return {};
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0 ? std::optional(integer) : std::nullopt;
}

class Parameter {
 public:
  explicit Parameter(const c10::Argument& argument)
      : name_(
            py::reinterpret_steal<py::object>(PyUnicode_InternFromString(argument.name().c_str()))),
        default_(argument.default_value()) {
    const auto* optional = argument.real_type()->castRaw<c10::OptionalType>();
    optional_ = optional != nullptr;
    kind_ = (optional ? optional->getElementType() : argument.real_type())->kind();
  }

  [[nodiscard]] PyObject* name() const { return name_.ptr(); }

  // False unless the value has the very type of the schema, or is null and has a default.
  bool push(PyObject* value, Stack& stack) const {
    const auto add = [&](auto&& converted) {
      stack.emplace_back(std::forward<decltype(converted)>(converted));
      return true;
    };
    if (!value) return default_ && add(*default_);
    if (value == Py_None) return optional_ && add(c10::IValue());
    switch (kind_) {
      case TypeKind::TensorType:
        return THPVariable_CheckExact(value) && add(THPVariable_Unpack(value));
      case TypeKind::BoolType:
        return PyBool_Check(value) && add(value == Py_True);
      case TypeKind::ScalarTypeType:
        return THPDtype_Check(value) && add(reinterpret_cast<THPDtype*>(value)->scalar_type);
      case TypeKind::StringType:
        return PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value) &&
               add(std::string(static_cast<const char*>(PyUnicode_DATA(value)),
                               PyUnicode_GET_LENGTH(value)));
      case TypeKind::FloatType:
      case TypeKind::NumberType:
        if (PyFloat_CheckExact(value)) return add(PyFloat_AS_DOUBLE(value));
        [[fallthrough]];
      case TypeKind::IntType: {
        const std::optional<int64_t> integer = integer_of(value);
        return integer && (kind_ == TypeKind::FloatType ? add(double(*integer)) : add(*integer));
      }
      default:
        return false;
    }
  }

 private:
  py::object name_;
  std::optional<c10::IValue> default_;
  TypeKind kind_;
  bool optional_;
};

class Overload {
 public:
  explicit Overload(c10::OperatorHandle handle) : handle_(std::move(handle)) {
    for (const c10::Argument& argument : handle_.schema().arguments()) {
      parameters_.emplace_back(argument);
      if (!argument.kwarg_only()) ++most_positional_;
    }
  }

  [[nodiscard]] std::optional<Stack> parse(const Given& given) const {
    if (given.positional.size() > most_positional_) return {};
    Stack stack;
    stack.reserve(parameters_.size());
    size_t keywords_used = 0;
    for (const Parameter& parameter : parameters_) {
      const bool by_position = stack.size() < given.positional.size();
      PyObject* const value =
          by_position ? given.positional[stack.size()] : given.keyword(parameter.name());
      if (!parameter.push(value, stack)) return {};
      if (value && !by_position) ++keywords_used;
    }
    if (keywords_used != given.keywords()) return {};
    return stack;
  }

  [[nodiscard]] std::optional<Stack> parse_options(const py::dict& given) const {
    Stack stack;
    size_t used = 0;
    for (const Parameter& parameter : std::span(parameters_).subspan(most_positional_)) {
      PyObject* const value = PyDict_GetItem(given.ptr(), parameter.name());
      if (!parameter.push(value, stack)) return {};
      if (value) ++used;
    }
    return used == given.size() ? std::optional(std::move(stack)) : std::nullopt;
  }

  // torch's parser would end in an internal assertion if the argument has a default.
  void check_given_once(const Given& given) const {
    if (!given.keyword_names) return;
    for (size_t p = 0; p < std::min(given.positional.size(), most_positional_); ++p) {
      TORCH_CHECK(PySequence_Contains(given.keyword_names, parameters_[p].name()) == 0,
                  handle_.schema().name(), "(): ", handle_.schema().arguments()[p].name(),
                  " is given both by position and by keyword");
    }
  }

  [[nodiscard]] py::object call(Stack& stack) const {
    {
      const py::gil_scoped_release others_may_run;
      handle_.callBoxed(stack);
    }
    if (stack.empty()) return py::none();
    if (stack.size() == 1) return py::cast(stack[0].toTensor());
    py::tuple results(stack.size());
    for (size_t r = 0; r < stack.size(); ++r) results[r] = stack[r].toTensor();
    return results;
  }

 private:
  c10::OperatorHandle handle_;
  std::vector<Parameter> parameters_;
  size_t most_positional_ = 0;
};

struct FastCall {
  std::string name;
  std::string documentation;
  std::vector<Overload> overloads;
  py::object general;
  PyMethodDef definition;
};

PyObject* call(PyObject* capsule, PyObject* const* values, Py_ssize_t positional,
               PyObject* keyword_names) {
  HANDLE_TH_ERRORS
  const auto& quick = *static_cast<const FastCall*>(PyCapsule_GetPointer(capsule, nullptr));
  const Given given{{values, size_t(positional)}, keyword_names};
  const bool is_traced = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  if (!at::impl::torch_function_mode_enabled() && !is_traced) {
    for (const Overload& overload : quick.overloads) {
      if (auto stack = overload.parse(given)) return overload.call(*stack).release().ptr();
    }
  }
  quick.overloads.front().check_given_once(given);
  return PyObject_Vectorcall(quick.general.ptr(), values, positional, keyword_names);
  END_HANDLE_TH_ERRORS
}

}  // namespace

std::optional<Stack> parse_options(const std::string& op, const py::dict& given) {
  // Never freed, since it holds Python objects. The GIL guards it.
  static auto* const kKnown = new std::unordered_map<std::string, Overload>;
  auto found = kKnown->find(op);
  if (found == kKnown->end()) {
    const std::string name = "fusewise::" + op;
    found =
        kKnown->emplace(op, c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")).first;
  }
  return found->second.parse_options(given);
}

py::object fast_call(const std::string& op, const std::vector<std::string>& overloads,
                     py::object general) {
  auto quick = std::make_unique<FastCall>();
  quick->name = op;
  quick->documentation = py::str(general.attr("__doc__"));
  quick->general = std::move(general);
  const std::string qualified = "fusewise::" + op;
  for (const std::string& overload : overloads) {
    quick->overloads.emplace_back(c10::Dispatcher::singleton().findSchemaOrThrow(
        qualified.c_str(), overload == "default" ? "" : overload.c_str()));
  }
  // Not a pybind11 function, which would pack the arguments into a tuple and a dict.
  quick->definition = {quick->name.c_str(),
                       reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                       METH_FASTCALL | METH_KEYWORDS, quick->documentation.c_str()};
  PyMethodDef* const definition = &quick->definition;
  const py::capsule owner(quick.release(),
                          [](void* owned) { delete static_cast<FastCall*>(owned); });
  PyObject* const function = PyCFunction_New(definition, owner.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace fusewise::python
