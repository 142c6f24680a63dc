#include "python/fingerprint.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>

namespace fusewise::python {
namespace {

namespace py = pybind11;

// Each `add` gives false once something cannot be compared, and `reason_` then says what.
class Fingerprint {
 public:
  // Without rules it is of arguments. A graph gets copies of those, so addresses do not count.
  Fingerprint(const std::string& device_type, const ModuleRules* rules)
      : device_type_(c10::Device(device_type).type()), rules_(rules) {}

  py::object of(PyObject* root) {
    root_ = root;
    if (rules_) seen_.reserve(kUsualObjects);
    if (!add(root)) return py::str(reason_);
    return py::make_tuple(digest_, tensors_, device_);
  }

 private:
  static constexpr int kDeepest = 100;
  static constexpr int kUsualObjects = 256;
  // Beyond this, an attribute has led to the rest of the program, as a reference to a trainer does.
  static constexpr int kMostObjects = 2000;
  static constexpr Py_ssize_t kMostBytes = 1 << 16;
  // A tensor on the host counts by value, since a kernel would get it as a number.
  static constexpr int64_t kMostHostElements = 16;

  bool put(auto... words) {
    (mix(uint64_t(words)), ...);
    return true;
  }

  // Each step is a bijection, so a single word that differs always changes the digest.
  void mix(uint64_t word) {
    digest_ = (digest_ ^ word) * 0x9e3779b97f4a7c15;
    digest_ ^= digest_ >> 29;
  }

  bool refuse(std::string reason) {
    reason_ = std::move(reason);
    return false;
  }

  bool cannot_compare(PyObject* value) {
    const std::string holder =
        rules_ ? "its attribute " + std::string(py::str(name_)) : "an argument";
    return refuse(holder + " holds a " + Py_TYPE(value)->tp_name + ", which cannot be compared");
  }

  // The commonest kinds come first, and a test that reads a class's bases comes late.
  bool add(PyObject* value) {
    if (value == nullptr || value == Py_None || PyBool_Check(value)) return put(value);
    put(Py_TYPE(value));
    if (is_empty_dict(value)) return true;
    if (PyUnicode_Check(value) || PyBytes_Check(value)) return add_hash(value);
    if (PyFloat_CheckExact(value)) return put(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)));
    if (PyLong_Check(value)) {
      // -1 has the hash of -2.
      int overflow = 0;
      const auto number = PyLong_AsLongLongAndOverflow(value, &overflow);
      return put(number) && (overflow == 0 || add_hash(value));
    }
    if (THPDtype_Check(value) || PyType_Check(value)) return put(value);
    // A graph cannot put its own copy there.
    if (functions_ > 0 && !rules_ && THPVariable_Check(value)) return cannot_compare(value);
    if (is_repeated(value)) return true;
    if (++depth_ > kDeepest) return cannot_compare(value);
    const bool compared = add_compound(value);
    --depth_;
    return compared;
  }

  // Which objects are the same one is part of the state, and a cycle must end.
  bool is_repeated(PyObject* value) {
    ++count_;
    if (Py_REFCNT(value) == 1 || PyTuple_CheckExact(value)) return false;
    const auto [first, is_new] = seen_.emplace(value, count_);
    return !is_new && put(~first->second);
  }

  bool add_compound(PyObject* value) {
    if (PyDict_CheckExact(value)) return add_items(value);
    if (PyTuple_Check(value) || PyList_Check(value)) return add_sequence(value);
    if (THPVariable_CheckExact(value)) return add_tensor(value);
    if (rules_ && PyObject_TypeCheck(value, as_type(rules_->module))) return add_module(value);
    if (THPVariable_Check(value)) return add_tensor(value);
    if (PyFloat_Check(value)) return add_made(PyFloat_FromDouble(PyFloat_AS_DOUBLE(value)));
    if (PyModule_Check(value)) return put(value);
    if (PyDict_Check(value)) return add_items(value) && add_attributes(value);
    if (PyAnySet_Check(value)) return add_made(PySequence_List(value));
    if (PyFunction_Check(value)) return add_function(value);
    if (PyMethod_Check(value))
      return add(PyMethod_GET_FUNCTION(value)) && add(PyMethod_GET_SELF(value));
    if (rules_ && Py_IS_TYPE(value, as_type(rules_->handle))) return true;
    if (rules_ && Py_IS_TYPE(value, as_type(rules_->ours))) return true;
    if (Py_IS_TYPE(value, &PyMethodDescr_Type)) return put(value);
    if (PyWeakref_CheckRef(value)) return add_made(PyObject_CallNoArgs(value));
    if (PyCell_Check(value)) return add(PyCell_GET(value));
    if (PySlice_Check(value)) return add_named(value, {"start", "stop", "step"});
    if (is_partial(value)) return add_named(value, {"func", "args", "keywords"});
    if (PyObject_CheckBuffer(value) != 0) return add_buffer(value);
    if (THPDevice_Check(value) || PyCFunction_Check(value)) return add_hash(value);
    if (is_made_in_python(Py_TYPE(value))) {
      if (!rules_ || ++objects_ > kMostObjects) return cannot_compare(value);
      return put(Py_TYPE(value)->tp_version_tag) && add_attributes(value);
    }
    // One that hashes by value cannot change, and tells its value, as a path or a range does.
    const hashfunc hash = Py_TYPE(value)->tp_hash;
    const bool is_value = hash != PyBaseObject_Type.tp_hash && hash != PyObject_HashNotImplemented;
    return is_value ? add_made(PyObject_Repr(value)) : cannot_compare(value);
  }

  static PyTypeObject* as_type(py::handle type) {
    return reinterpret_cast<PyTypeObject*>(type.ptr());
  }

  static bool is_empty_dict(PyObject* value) {
    return (PyDict_CheckExact(value) || PyODict_CheckExact(value)) && PyDict_GET_SIZE(value) == 0;
  }

  static bool is_partial(PyObject* value) {
    return std::string_view(Py_TYPE(value)->tp_name) == "functools.partial";
  }

  // Whether its instances have all their state in their attributes, unlike a generator of numbers.
  static bool is_made_in_python(const PyTypeObject* type) {
    if (std::string_view(type->tp_name) == "types.SimpleNamespace") return true;
    // An instance of a plain class has no more than its header, its dict and its weak references.
    return type->tp_dictoffset != 0 &&
           type->tp_basicsize <= Py_ssize_t(sizeof(PyObject) + 2 * sizeof(void*));
  }

  // NumPy's arrays and numbers.
  bool add_buffer(PyObject* value) {
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_ND) != 0) {
      PyErr_Clear();
      return cannot_compare(value);
    }
    const bool is_small = view.len <= kMostBytes;
    for (int d = 0; d < view.ndim; ++d) put(view.shape[d]);
    if (is_small) add_bytes(view.buf, view.len);
    PyBuffer_Release(&view);
    return is_small || cannot_compare(value);
  }

  bool add_bytes(const void* data, size_t count) {
    return put(std::hash<std::string_view>()({static_cast<const char*>(data), count}));
  }

  bool add_hash(PyObject* value) {
    const Py_hash_t hash = PyObject_Hash(value);
    if (hash != -1) return put(hash);
    PyErr_Clear();
    return cannot_compare(value);
  }

  // It takes a new reference. That lives to the end, or another object might get its address.
  bool add_made(PyObject* value) {
    if (value == nullptr) throw py::error_already_set();
    return add(made_.emplace_back(py::reinterpret_steal<py::object>(value)).ptr());
  }

  bool add_named(PyObject* value, std::initializer_list<const char*> names) {
    return std::ranges::all_of(
        names, [&](const char* name) { return add_made(PyObject_GetAttrString(value, name)); });
  }

  bool add_attributes(PyObject* value) {
    // An OrderedDict would make its own when asked.
    if (Py_TYPE(value)->tp_dictoffset == 0 || PyODict_CheckExact(value)) return true;
    return add_made(PyObject_GenericGetDict(value, nullptr));
  }

  bool add_sequence(PyObject* sequence) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
      if (!add(PySequence_Fast_GET_ITEM(sequence, i))) return false;
    }
    return put(PySequence_Fast_GET_SIZE(sequence));
  }

  bool add_items(PyObject* dict) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value) != 0;) {
      if (!add(key) || !add(value)) return false;
    }
    return put(PyDict_GET_SIZE(dict));
  }

  // By its hash too, since new code may get the address of code that has gone.
  bool add_code(PyObject* function) {
    return put(PyFunction_GET_CODE(function)) && add_hash(PyFunction_GET_CODE(function));
  }

  bool add_function(PyObject* function) {
    ++functions_;
    const bool compared = add_code(function) && add(PyFunction_GET_DEFAULTS(function)) &&
                          add(PyFunction_GET_KW_DEFAULTS(function)) &&
                          add(PyFunction_GET_CLOSURE(function));
    --functions_;
    return compared;
  }

  bool add_tensor(PyObject* value) {
    const at::Tensor& tensor = THPVariable_Unpack(value);
    const bool is_dense =
        tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage();
    const bool is_exact = THPVariable_CheckExact(value);
    if (!is_dense || tensor.key_set().has(c10::DispatchKey::Python) || !(is_exact || rules_)) {
      return cannot_compare(value);
    }
    put(tensor.key_set().raw_repr(), tensor.scalar_type(), tensor.requires_grad(), tensor.dim());
    for (const int64_t size : tensor.sizes()) put(size);
    for (const int64_t stride : tensor.strides()) put(stride);
    if (tensor.device().type() != device_type_) return add_host_tensor(tensor);
    if (device_.value_or(tensor.device()) != tensor.device())
      return refuse("it uses several devices");
    device_ = tensor.device();
    tensors_.append(value);
    if (!rules_) return true;
    PyObject* const hooks = reinterpret_cast<THPVariable*>(value)->backward_hooks;
    if (hooks != nullptr && PyDict_Check(hooks) && PyDict_GET_SIZE(hooks) > 0) {
      return refuse("a parameter has a hook");
    }
    put(tensor.storage().data(), tensor.storage_offset(), tensor.is_leaf());
    return is_exact || add_attributes(value);  // A quantised parameter has its scales there.
  }

  bool add_host_tensor(const at::Tensor& tensor) {
    if (!tensor.is_cpu() || tensor.numel() > kMostHostElements || tensor.requires_grad()) {
      return refuse("it has a tensor on " + tensor.device().str());
    }
    const at::Tensor dense = tensor.contiguous();
    return add_bytes(dense.const_data_ptr(), dense.nbytes());
  }

  bool add_module(PyObject* module) {
    if (!add_class(Py_TYPE(module))) return false;
    const auto attributes =
        py::reinterpret_steal<py::dict>(PyObject_GenericGetDict(module, nullptr));
    PyObject *name = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(attributes.ptr(), &at, &name, &value) != 0;) {
      // Most are empty tables of hooks.
      if (is_empty_dict(value)) continue;
      const Py_hash_t hash = py::hash(name);
      if (std::ranges::count(rules_->ignored, hash) > 0) continue;
      PyObject* const owner = PyMethod_Check(value) ? PyMethod_GET_SELF(value) : value;
      if (Py_IS_TYPE(owner, as_type(rules_->ours))) continue;
      name_ = name;
      const bool is_vetted = std::ranges::count(rules_->vetted, hash) > 0;
      if (!(is_vetted ? vet(module, name, value) : put(hash) && add(value))) return false;
    }
    return true;
  }

  // The outermost module's own hooks run outside its graph.
  bool vet(PyObject* module, PyObject* name, PyObject* value) {
    if (module == root_) return true;
    const py::object reason =
        rules_->objection(py::handle(module), py::handle(name), py::handle(value));
    return reason.is_none() ? put(count_) && add(name) : refuse(py::str(reason));
  }

  // Python gives a class a new tag whenever it or a base changes, at the next lookup.
  bool add_class(PyTypeObject* type) {
    if (!seen_.emplace(type, 0).second) return true;
    static PyObject* const kForward = PyUnicode_InternFromString("forward");
    PyObject* const forward = _PyType_Lookup(type, kForward);
    put(type->tp_version_tag);
    return forward == nullptr || !PyFunction_Check(forward) || add_code(forward);
  }

  c10::DeviceType device_type_;
  const ModuleRules* rules_;
  PyObject* root_ = nullptr;
  py::handle name_;  // Of the module's attribute that is being added.
  uint64_t digest_ = 0;
  py::list tensors_;
  std::optional<c10::Device> device_;
  std::string reason_;
  ska::flat_hash_map<const void*, int64_t> seen_;
  std::vector<py::object> made_;
  int64_t count_ = 0;
  int depth_ = 0;
  int functions_ = 0;  // That the value being added is inside of.
  int objects_ = 0;
};

}  // namespace

py::object fingerprint_of_arguments(py::handle arguments, const std::string& device_type) {
  return Fingerprint(device_type, nullptr).of(arguments.ptr());
}

py::object fingerprint_of_module(py::handle module, const std::string& device_type,
                                 const ModuleRules& rules) {
  return Fingerprint(device_type, &rules).of(module.ptr());
}

}  // namespace fusewise::python
