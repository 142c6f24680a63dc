// Importing this module registers the ops. It holds only what is not an op.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include "call/declaration.h"
#include "cpu/simd/isa.h"
#include "math/elementwise/table.h"
#include "products/decode_attention.h"
#include "products/few_rows.h"
#include "products/matmul.h"
#include "python/fast_call.h"
#include "python/fingerprint.h"
#include "python/observer.h"
#include "python/signature.h"

#ifdef FUSEWISE_WITH_CUDA
#include "cuda/common/capture.h"
#include "cuda/engine.h"
#include "python/generator.h"
#endif

namespace {

namespace py = pybind11;

py::dict build_info() {
  py::dict info;
  info["torch"] = TORCH_VERSION;
  info["compiler"] = __VERSION__;
#ifdef FUSEWISE_WITH_CUDA
  info["cuda"] = fusewise::cuda::toolkit_version();
  info["cuda_architectures"] = fusewise::cuda::architectures();
#else
  info["cuda"] = py::none();
  info["cuda_architectures"] = py::list();
#endif
#ifdef FUSEWISE_CUTLASS
  info["cutlass"] = C10_STRINGIZE(FUSEWISE_CUTLASS);
#else
  info["cutlass"] = py::none();
#endif
  info["cpu_isa"] = fusewise::cpu::isa_in_use();
  info["cpu_isas"] = fusewise::cpu::available_isas();
  return info;
}

// For each activation: its name, whether it is an op, and whether it is an `act`.
py::list activations() {
  py::list rows;
  for (const auto& entry : fusewise::kActivations) {
    rows.append(py::make_tuple(entry.name, (entry.uses & fusewise::kOp) != 0,
                               (entry.uses & fusewise::kAct) != 0));
  }
  return rows;
}

py::dict roles_of(const std::vector<fusewise::OperandInfo>& operands) {
  constexpr const char* kRoles[] = {"data",    "broadcast",  "broadcast_to", "per_column",
                                    "per_row", "per_tensor", "index"};
  static_assert(std::size(kRoles) == size_t(fusewise::Role::Index) + 1);
  py::dict roles;
  for (const auto& operand : operands) {
    if (operand.kind != fusewise::Kind::Integer) roles[operand.name] = kRoles[int(operand.role)];
  }
  return roles;
}

// The fields of fusewise._schemas.declarations.Declaration, by NAME or NAME.OVERLOAD.
py::dict declarations() {
  py::dict all;
  for (const fusewise::ops::Declaration* op : fusewise::ops::declarations()) {
    py::dict fields;
    fields["inputs"] = roles_of(op->inputs);
    fields["results"] = roles_of(op->results);
    fields["has_out"] = op->has_out;
    fields["reduced_axis"] = op->reduction.axis;
    fields["keepdim"] = op->reduction.keepdim;
    fields["differentiable"] = op->differentiable;
    fields["has_gate"] = op->has_gate;
    fields["backward_of"] = op->backward_of;
    fields["composite"] = op->composite;
    all[py::str(op->overload.empty() ? op->name : op->name + "." + op->overload)] = fields;
  }
  return all;
}

namespace products = fusewise::products;

// These give None for options that are not of the schema's very types.

std::optional<products::Gate> parse_gate(products::Gate::Kind kind, const py::dict& given) {
  const char* const op = kind == products::Gate::Kind::Biased ? "bias_act" : "gated_act";
  auto options = fusewise::python::parse_options(op, given);
  if (!options) return {};
  return products::Gate(kind, *std::move(options));
}

products::OptionalTensor gated_linear(const at::Tensor& x, const products::OptionalTensor& up,
                                      const at::Tensor& weight,
                                      const products::OptionalTensor& bias, const py::dict& given) {
  const auto gate = parse_gate(products::Gate::Kind::Gated, given);
  if (!gate) return {};
  const py::gil_scoped_release others_may_run;
  return products::gated_linear(x, up, weight, bias, *gate, products::Matmul());
}

products::OptionalTensor gated_mlp(const at::Tensor& x, const std::vector<at::Tensor>& weights,
                                   const at::Tensor& down, const py::dict& given) {
  const auto gate = parse_gate(products::Gate::Kind::Gated, given);
  if (!gate) return {};
  const py::gil_scoped_release others_may_run;
  return products::gated_mlp(x, weights, down, *gate, products::Matmul());
}

products::OptionalTensor linear_act(const at::Tensor& x, const at::Tensor& weight,
                                    const at::Tensor& bias, const products::OptionalTensor& down,
                                    const products::OptionalTensor& down_bias,
                                    const py::dict& given) {
  const auto gate = parse_gate(products::Gate::Kind::Biased, given);
  if (!gate) return {};
  const py::gil_scoped_release others_may_run;
  return products::linear_act(x, weight, bias, *gate, down, down_bias);
}

std::optional<std::vector<at::Tensor>> forked_norm(
    const std::string& norm, const at::Tensor& x,
    const std::vector<products::OptionalTensor>& parameters, const py::dict& given) {
  const auto options = fusewise::python::parse_options(norm, given);
  if (!options) return {};
  const py::gil_scoped_release others_may_run;
  return products::forked_norm(norm, x, parameters, *options);
}

std::optional<std::vector<at::Tensor>> few_rows(const at::Tensor& x,
                                                const std::vector<at::Tensor>& weights,
                                                const std::vector<products::OptionalTensor>& biases,
                                                const std::optional<py::dict>& gate_options,
                                                const std::optional<products::Norm>& norm,
                                                const products::OptionalTensor& addend,
                                                bool early) {
  const auto gate =
      gate_options ? parse_gate(products::Gate::Kind::Gated, *gate_options) : std::nullopt;
  if (gate_options && !gate) return {};
  return products::few_rows(x, weights, biases, gate ? &*gate : nullptr, norm, addend, early);
}

void bind_decoding(py::module_& module) {
  py::class_<products::Norm>(module, "Norm")
      .def(py::init<products::OptionalTensor, double, double, bool>());
  py::class_<products::Rotation>(module, "Rotation")
      .def(py::init<at::Tensor, at::Tensor, bool, std::optional<products::Norm>,
                    products::OptionalTensor>());
  py::class_<products::LayerCache>(module, "LayerCache")
      .def(py::init<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>());
  module.def("few_rows", torch::wrap_pybind_function(few_rows), py::arg(), py::arg(), py::arg(),
             py::arg(), py::arg(), py::arg(), py::arg("early") = false);
  module.def("decode_attention", torch::wrap_pybind_function(products::decode_attention));
}

// For fusewise._graphs.
void bind_graphs(py::module_& module) {
  using fusewise::python::ModuleRules, fusewise::python::Observer;
  using Hashes = std::vector<Py_hash_t>;
  py::class_<ModuleRules>(module, "ModuleRules")
      .def(py::init<py::type, py::type, py::type, Hashes, Hashes, py::object>());
  module.def("fingerprint_of_arguments", &fusewise::python::fingerprint_of_arguments);
  module.def("fingerprint_of_module", &fusewise::python::fingerprint_of_module);
  py::class_<Observer>(module, "Observer")
      .def(py::init<c10::Device, bool>())
      .def("start", &Observer::start)
      .def("stop", &Observer::stop)
      .def("outside", &Observer::outside)
      .def("has_made", &Observer::has_made)
      .def_property_readonly("refusal", &Observer::refusal)
      .def_property_readonly("draws", &Observer::draws);
#ifdef FUSEWISE_WITH_CUDA
  module.def("new_stream",
             [] { return reinterpret_cast<uintptr_t>(fusewise::cuda::new_stream()); });
  module.def("restart_capture", [](uintptr_t stream) {
    fusewise::cuda::restart_capture(std::bit_cast<fusewise::Stream>(stream));
  });
  module.attr("CAPTURE_TAKES_GENERATOR") = fusewise::python::kCaptureTakesGenerator<>;
  module.def("begin_without_generator",
             torch::wrap_pybind_function(fusewise::python::begin_without_generator));
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  products::define_compiled_ops();
  bind_graphs(module);
  bind_decoding(module);
  module.def("declarations", &declarations);
  module.def("build_info", &build_info);
  module.def("activations", &activations);
  module.def("fast_call", &fusewise::python::fast_call);
  module.def("signature", &fusewise::python::signature);
  module.def("linears", torch::wrap_pybind_function_no_gil(products::separate_linears));
  module.def("low_rank_linear", torch::wrap_pybind_function_no_gil(products::low_rank_linear));
  module.def("narrowed", torch::wrap_pybind_function_no_gil(products::narrowed));
  module.def("gated_linear", torch::wrap_pybind_function(gated_linear));
  module.def("gated_mlp", torch::wrap_pybind_function(gated_mlp));
  module.def("linear_act", torch::wrap_pybind_function(linear_act));
  module.def("force_epilogue", &products::force_epilogue);
  module.def("forked_norm", torch::wrap_pybind_function(forked_norm));
  module.def("allow_pdl", []([[maybe_unused]] bool allowed) {
#ifdef FUSEWISE_WITH_CUDA
    fusewise::cuda::allow_pdl(allowed);
#endif
  });
  module.def("use_cpu_isa", &fusewise::cpu::use_isa);
}
