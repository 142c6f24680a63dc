// Makes the operands. Each way to do so is an op, so that a compiler can trace the nodes. It runs a
// kernel of cuda/fp8/ where there is one, and otherwise several steps with the same result.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "cuda/fp8/fp8.h"
#include "ops/quantise/quant_op.h"
#include "products/fp8/fp8_matmul.h"
#include "products/gated_op.h"
#include "products/kernel_operands.h"

namespace fusewise::products::fp8 {
namespace {

#ifdef FUSEWISE_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

using TensorVector = std::vector<Tensor>;

Rows empty_rows(const Tensor& like, int64_t rows, int64_t columns) {
  return {at::empty({rows, columns}, like.options().dtype(at::kFloat8_e4m3fn)),
          at::empty({rows, 1}, like.options().dtype(at::kFloat))};
}

bool is_kernel_matrix(const Tensor& matrix, const Tensor& like) {
  return is_plain(matrix, like) && is_aligned(matrix) &&
         std::max(matrix.size(0), matrix.size(1)) <= kLargestSize;
}

// Transposing.

c10::SymInt padded(const c10::SymInt& rows) {
  return (rows + (cuda::kFp8Multiple - 1)) / cuda::kFp8Multiple * cuda::kFp8Multiple;
}

TensorVector transposed_in_steps(at::TensorList sources, at::TensorList scales) {
  TensorVector with_zero = scales.vec();  // Since there may be no rows.
  with_zero.push_back(scales[0].new_zeros({1, 1}));
  const Tensor largest = at::cat(with_zero).amax(), inverse = largest.reciprocal();
  TensorVector parts;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor& source = sources[i];
    const Tensor factors = source.element_size() == 1 ? scales[i] * inverse : inverse;
    parts.push_back(source.to(at::kFloat) * factors);
  }
  const Tensor all = at::cat(parts);
  const c10::SymInt padding = padded(all.sym_size(0)) - all.sym_size(0);
  const Tensor values =
      at::constant_pad_nd_symint(all, {0, 0, 0, padding}).to(at::kFloat8_e4m3fn).t();
  return {values.clone(at::MemoryFormat::Contiguous),
          largest.repeat_symint({1, values.sym_size(0)})};
}

void check_sources(at::TensorList sources, at::TensorList scales) {
  TORCH_CHECK(
      !sources.empty() && sources.size() <= cuda::kMostStacked && scales.size() == sources.size(),
      "fusewise: _fp8_transposed has the wrong number of operands");
}

TensorVector transposed_meta(at::TensorList sources, at::TensorList scales) {
  check_sources(sources, scales);
  c10::SymInt rows = 0;
  for (const Tensor& source : sources) rows += source.sym_size(0);
  const c10::SymInt columns = sources[0].sym_size(1);
  return {at::empty_symint({columns, padded(rows)}, sources[0].options().dtype(at::kFloat8_e4m3fn)),
          at::empty_symint({1, columns}, scales[0].options())};
}

TensorVector transposed_op(at::TensorList sources, at::TensorList scales) {
  check_sources(sources, scales);
  const Tensor& first = sources[0];
  if (!first.is_cuda() || first.numel() == 0) return transposed_in_steps(sources, scales);
  cuda::Fp8Transpose call{.sources = {},
                          .dtype = ops::engine_dtype(first.scalar_type()),
                          .columns = int(first.size(1)),
                          .result = {},
                          .scale = nullptr};
  TensorVector dense;
  int64_t width = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor source = dense.emplace_back(
        is_aligned(sources[i]) ? sources[i] : sources[i].clone(at::MemoryFormat::Contiguous));
    if (!is_kernel_matrix(source, first) || width % cuda::kFp8Multiple != 0)
      return transposed_in_steps(sources, scales);
    const float* const of_rows = dense.emplace_back(scales[i].contiguous()).const_data_ptr<float>();
    call.sources[i] = {matrix_of(source), of_rows, int(source.size(0))};
    width += source.size(0);
  }
  const Rows result = empty_rows(first, call.columns, padded(width).expect_int());
  call.result = matrix_of(result.values);
  call.scale = result.scales.mutable_data_ptr<float>();
  const c10::DeviceGuard on_its_device(first.device());
  if constexpr (kHasCuda) cuda::launch_fp8_transpose(call, ops::current_stream(first.device()));
  return {result.values, result.scales.view({1, -1})};
}

// Gates.

Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.toOptional<Tensor>().value_or(Tensor());
}

GateInputs gate_inputs(Args args, const Gate& options) {
  return {args[0].toTensor(), tensor_or_undefined(args[1]), tensor_or_undefined(args[2]), options};
}

// The inputs in the kernel's order, if it takes them. A row has `results` times their width.
std::optional<Operands> for_gate_kernel(const GateCall& call, const GateInputs& inputs,
                                        int results) {
  const Tensor& x = inputs.x;
  if (!is_narrow_on_gpu(x) || !call.fits()) return {};
  Operands values =
      call.operands(inputs.up.defined() ? TensorVector{x, inputs.up} : TensorVector{x}, 1);
  if (!is_kernel_matrix(values[0], x)) return {};
  if (inputs.bias.defined()) {
    if (!is_usable_bias(inputs.bias, x, x.size(1))) return {};
    values[1] = inputs.bias;
  } else if (!is_kernel_matrix(values[1], x) || values[1].sizes() != values[0].sizes()) {
    return {};
  }
  if constexpr (kHasCuda) {
    if (cuda::fits_fp8_gate(results * values[0].size(1))) return values;
  }
  return {};
}

template <Direction kDirection>
void launch_gate(const GateCall& call, const Tensor& x, const cuda::Fp8Gate& arguments) {
  if constexpr (kHasCuda) {
    cuda::launch_fp8_gate<kDirection>(arguments, ops::engine_dtype(x.scalar_type()), call.stream());
  }
}

float* scales_of(const Rows& rows) {
  if (!rows.scales.defined()) return nullptr;
  return const_cast<float*>(rows.scales.const_data_ptr<float>());
}

c10::IValue gate_op(Args args, const Gate& options) {
  const GateInputs inputs = gate_inputs(args, options);
  const Gate gate = inputs.gate();
  const Tensor& x = inputs.x;
  const GateCall call(gate, x, inputs.second());
  Rows result;
  if (const auto values = for_gate_kernel(call, inputs, 1)) {
    result = empty_rows(x, x.size(0), (*values)[0].size(1));
    launch_gate<Direction::Forward>(
        call, x,
        {call.for_kernel(x.size(0), *values, result.values, {}), {}, scales_of(result), {}});
  } else {
    result = quantised(gate.forward(x, inputs.second()));
  }
  return TensorVector{result.values, result.scales};
}

c10::IValue gate_backward_op(Args args, const Gate& options) {
  const GateInputs inputs = gate_inputs(args, options);
  const Gate gate = inputs.gate();
  const Tensor &x = inputs.x, &grad = args[3].toTensor();
  const int arguments = gate.is_biased() ? 1 : 2;
  const bool wants_result = !args[4].isNone();
  const GateCall call(gate, x, inputs.second());
  Rows gradient, result;
  if (const auto values = for_gate_kernel(call, inputs, arguments);
      values && is_kernel_matrix(grad, x) && grad.sizes() == (*values)[0].sizes()) {
    const int64_t rows = grad.size(0), columns = grad.size(1);
    gradient = empty_rows(x, rows, arguments * columns);
    if (wants_result)
      result = {empty_rows(x, rows, columns).values, args[4].toTensor().contiguous()};
    const Operands halves = call.operands(gradient.values, 1);
    launch_gate<Direction::Backward>(call, x,
                                     {call.for_kernel(rows, *values, result.values, halves),
                                      matrix_of(grad), scales_of(result), scales_of(gradient)});
  } else {
    const bool has_up = inputs.up.defined();
    const auto [of_x, of_up] = gate.backward(grad, x, inputs.second(), true, has_up);
    gradient = quantised(has_up ? at::cat({of_x, of_up}, 1) : of_x);
    if (wants_result) result = quantised(gate.forward(x, inputs.second()));
  }
  TensorVector all{gradient.values, gradient.scales};
  if (wants_result) all.push_back(result.values);
  return all;
}

TensorVector call_below_autograd(const c10::OperatorHandle& op, Stack stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.callBoxed(stack);
  return stack[0].toTensorVector();
}

TensorVector call_with_gate(const c10::OperatorHandle& op, const GateInputs& inputs, Stack others) {
  others.insert(others.begin(), {inputs.x, ops::boxed(inputs.up), ops::boxed(inputs.bias)});
  others.insert(others.end(), inputs.options.options().begin(), inputs.options.options().end());
  return call_below_autograd(op, std::move(others));
}

}  // namespace

Rows quantised(const Tensor& x) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const ops::Tensors both = ops::fp8_rows(x);
  return {both[0], both[1]};
}

Transposed transposed(const Rows& rows) { return transposed(rows.values, rows.scales); }

Transposed transposed(at::TensorList weights, at::TensorList scales) {
  static const c10::OperatorHandle kOp = op_named("_fp8_transposed");
  const TensorVector both = call_below_autograd(kOp, {weights.vec(), scales.vec()});
  return {both[0], both[1]};
}

Rows quantised_gate(const GateInputs& inputs) {
  static const c10::OperatorHandle kOp = op_named("_fp8_gate");
  const TensorVector both = call_with_gate(kOp, inputs, {});
  return {both[0], both[1]};
}

GateGradient quantised_gate_backward(const Tensor& grad, const GateInputs& inputs,
                                     const Tensor& result_scales) {
  static const c10::OperatorHandle kOp = op_named("_fp8_gate_backward");
  const TensorVector all = call_with_gate(kOp, inputs, {grad, ops::boxed(result_scales)});
  return {{all[0], all[1]}, {all.size() > 2 ? all[2] : Tensor(), result_scales}};
}

void define_operand_ops(torch::Library& library) {
  constexpr auto kKey = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("_fp8_transposed(Tensor[] sources, Tensor[] scales) -> Tensor[]",
              torch::dispatch(kKey, transposed_op), {at::Tag::pt2_compliant_tag});
  library.impl("_fp8_transposed", torch::dispatch(c10::DispatchKey::Meta, transposed_meta));
  define_gated<gate_op>(library, "_fp8_gate", "Tensor x, Tensor? up, Tensor? bias", "Tensor[]",
                        kKey);
  define_gated<gate_backward_op>(
      library, "_fp8_gate_backward",
      "Tensor x, Tensor? up, Tensor? bias, Tensor grad, Tensor? result_scales", "Tensor[]", kKey);
}

}  // namespace fusewise::products::fp8
