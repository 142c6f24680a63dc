// The derivatives of the elementwise ops as ATen ops, for higher orders, forward mode and vmap.
#include "tensor/tensor_value.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "dispatch/backward_op.h"
#include "math/elementwise/table.h"
#include "ops/elementwise/map_op.h"

namespace fusewise::ops {
namespace {

using Values = std::array<TensorValue, 3>;

struct Derivatives {
  template <class Formula>
  static Values visit(const Values& x, const Values& g, const Options<double>& options) {
    Values dx;
    Formula::template backward<TensorMath>(x.data(), g.data(), options, dx.data());
    return dx;
  }
};

Values derivatives(const MapCall& map, const Values& x, const Values& g) {
  return visit_formula<Derivatives>(map.formula, x, g, map.settings.options);
}

// The bias's shape when it is broadcast against x.
Shape bias_shape(const MapCall& map) {
  Shape shape(map.rank() - map.dim, 1);
  shape[0] = map.call.tensor(map.bias)->sym_size(0);
  return shape;
}

// The formula's inputs, from a tensor (or none) for each of the call's.
Tensors formula_inputs(const MapCall& map, const Tensors& given, ScalarType dtype) {
  Tensors wide;
  for (const Tensor& tensor : given) wide.push_back(tensor.defined() ? tensor.to(dtype) : tensor);
  if (map.bias >= 0 && wide[map.bias].defined()) {
    const Tensor bias = wide[map.bias].view_symint(bias_shape(map));
    wide[0] =
        wide[0].defined() ? wide[0] + bias : bias.expand_symint(map.call.tensor(0)->sym_sizes());
  }
  Tensors inputs;
  for (int n = 0; n < map.arity(); ++n) {
    const int half = map.source(n);
    const c10::SymInt size = map.packed ? map.shape[map.dim] : 0;
    if (!map.packed) {
      inputs.push_back(wide[map.argument(n)]);
    } else if (map.settings.interleaved) {
      inputs.push_back(wide[0].slice_symint(map.dim, half, std::nullopt, 2));
    } else {
      inputs.push_back(wide[0].narrow_symint(map.dim, size * half, size));
    }
  }
  return inputs;
}

Values input_values(const MapCall& map, ScalarType dtype) {
  const Tensors inputs = formula_inputs(map, map.call.inputs(), dtype);
  Values x;
  for (int n = 0; n < map.arity(); ++n) {
    x[n] = inputs[n].defined() ? TensorValue(inputs[n])
                               : TensorValue(map.call.args[n].toScalar().toDouble());
  }
  return x;
}

Tensor pack(const MapCall& map, const Tensor& first, const Tensor& second) {
  if (!map.settings.interleaved) return at::cat({first, second}, map.dim);
  return at::stack({first, second}, map.dim + 1).reshape_symint(map.call.tensor(0)->sym_sizes());
}

}  // namespace

Tensors decompose_gradients(const MapCall& map, const Call& backward) {
  const Tensor& any_grad = any_gradient(backward);
  const Args grads = incoming_gradients(backward);
  const ScalarType dtype = compute_dtype(backward.inputs());
  Values g;
  for (size_t r = 0; r < grads.size(); ++r) {
    if (grads[r].isTensor()) g[r] = TensorValue(grads[r].toTensor().to(dtype));
  }
  const Values dx = derivatives(map, input_values(map, dtype), g);
  // Since source() is its own inverse, this is the gradient of an operand or of a half.
  const auto of_source = [&](int source) { return dx[map.source(source)].tensor(any_grad); };
  const Tensor of_x = map.packed ? pack(map, of_source(0), of_source(1)) : of_source(0);

  Tensors gradients(map.call.op.inputs());
  for (int i = 0; i < map.call.op.inputs(); ++i) {
    const Tensor* input = map.call.tensor(i);
    if (!input || !has_bit(output_mask_of(backward), i)) continue;
    const Tensor summed =
        i == map.bias ? of_x.sum_to_size_symint(bias_shape(map)).reshape_symint(input->sym_sizes())
                      : (i == 0 ? of_x : of_source(i)).sum_to_size_symint(input->sym_sizes());
    gradients[i] = summed.to(input->scalar_type());
  }
  return gradients;
}

// Elementwise, so a tangent is multiplied by the same derivative as a gradient is.
Tensor decompose_tangent(const MapCall& primal, const Tensors& tangents, int result) {
  const ScalarType dtype = compute_dtype(primal.call.inputs());
  const Values x = input_values(primal, dtype);
  const Tensors inputs = formula_inputs(primal, tangents, dtype);
  Tensor sum;
  for (int n = 0; n < primal.arity(); ++n) {
    if (!inputs[n].defined()) continue;
    Values g;
    g[result] = TensorValue(inputs[n]);
    const Tensor term = derivatives(primal, x, g)[n].tensor(inputs[n]);
    sum = sum.defined() ? sum + term : term;
  }
  // A result must not share its tangent with an input.
  return sum.clone();
}

}  // namespace fusewise::ops
