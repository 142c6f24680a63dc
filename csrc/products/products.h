// Autograd nodes that span several ops, to save a pass over memory or a saved tensor. They are in
// C++ because a Python Function costs more host time than a small model's kernels take. Their
// backward passes are made of differentiable ops. torch.func cannot use them, and a compiler
// only through an op (compiled.cpp).
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <optional>
#include <string>
#include <vector>

namespace fusewise::products {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::jit::Stack;

class Gate;
class Matmul;
struct GateResults;

// Linear layers of one input, whose gradient is added up inside the matrix products. All operands
// have one dtype. A caller that has computed the results already passes them.
std::vector<Tensor> linears(const Tensor& x, const std::vector<Tensor>& weights,
                            const std::vector<OptionalTensor>& biases,
                            const std::vector<Tensor>& results = {});

// The same with a node for each, for results that may be used apart.
std::vector<Tensor> separate_linears(const Tensor& x, const std::vector<Tensor>& weights,
                                     const std::vector<OptionalTensor>& biases);

// A linear layer of gate(x, second), which backward computes again. `product` is the gate's result
// if the caller has that already.
Tensor gated_linear(const Tensor& x, const OptionalTensor& second, const Tensor& weight,
                    const OptionalTensor& bias, const Gate& gate, const Matmul& matmul,
                    const Tensor& product = {});

// Those two in a row, without biases. There are two `weights`, or a packed one.
Tensor gated_mlp(const Tensor& x, const std::vector<Tensor>& weights, const Tensor& down,
                 const Gate& gate, const Matmul& matmul);

// Its first half, in separate steps and without a node.
GateResults gate_of_linears(const Tensor& x, const std::vector<Tensor>& weights, const Gate& gate);

// bias_act of a linear layer, and with `down` a second linear layer of that. It gives nothing for
// sizes at which the activation is not to run inside the matrix product.
OptionalTensor linear_act(const Tensor& x, const Tensor& weight, const Tensor& bias,
                          const Gate& gate, const OptionalTensor& down,
                          const OptionalTensor& down_bias);

// LoRA: linear(input, weight, bias) + scaling * linear(linear(dropped_input, a), b). Without that,
// a gets the input times `keep` (tensor/keep.h), or the input itself. All others have one dtype.
// With `fp8_input`, which is `_fp8_input` of the input, the products with `weight` are in FP8.
Tensor low_rank_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& dropped_input, const Tensor& a, const Tensor& b,
                       double scaling, const std::optional<std::vector<Tensor>>& fp8_input,
                       const OptionalTensor& keep);

// A float32 weight as autocast casts it. The nodes give its gradient in float32 at once.
Tensor narrowed(const Tensor& weight, at::ScalarType dtype);

// The norm of x, and x itself for the residual path. The norm's backward adds the two gradients.
// `parameters` and `options` are all the other arguments of the op `norm`.
std::vector<Tensor> forked_norm(const std::string& norm, const Tensor& x,
                                const std::vector<OptionalTensor>& parameters,
                                const Stack& options);

// Call it once, after the public ops are registered.
void define_compiled_ops();

}  // namespace fusewise::products
