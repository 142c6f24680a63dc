// The matrix products of a linear layer, y = x weightᵀ + bias. The nodes multiply only through
// this, so it alone chooses kernels. Inputs and gradients come as rows.
//
//   matmul.save(ctx);                                       // In forward.
//   y = matmul.linear(rows, weight, bias);
//   of_rows = Matmul(ctx).input_gradient(grad, weight);     // In backward.
#pragma once

#include "products/epilogue.h"

namespace fusewise::products {

// `mm` has no alpha.
inline Tensor scaled_product(const Tensor& left, const Tensor& right, double scaling) {
  return left.new_empty({}).addmm(left, right, /*beta=*/0, scaling);
}

class Matmul {
 public:
  // A compiler knows neither sizes nor addresses. It gets ops, which choose a kernel as they run.
  enum class Caller : uint8_t { Eager, Compiler };

  explicit Matmul(Caller caller = Caller::Eager) : caller_(caller) {}
  explicit Matmul(AutogradContext* saved) : caller_(Caller(saved->saved_data["matmul"].toInt())) {}

  void save(AutogradContext* ctx) const { ctx->saved_data["matmul"] = int64_t(caller_); }

  // x may have any leading dimensions.
  [[nodiscard]] static Tensor linear(const Tensor& x, const Tensor& weight,
                                     const OptionalTensor& bias = {});

  // total += linear(rows, weight), or with a bias, total = linear(rows, weight, bias).
  static void linear_into(Tensor& total, const Tensor& rows, const Tensor& weight,
                          const OptionalTensor& bias = {});

  // Added to `total` in place, if there is one.
  [[nodiscard]] static Tensor input_gradient(const Tensor& grad, const Tensor& weight,
                                             const Tensor& total = {});

  // `form` is the weight's gradient_form().
  [[nodiscard]] static Tensor weight_gradient(const Tensor& grad, const Tensor& rows, int64_t form,
                                              double scaling = 1);

  [[nodiscard]] static Tensor bias_gradient(const Tensor& grad);

  // These two are as in epilogue.h, and give nothing where no kernel of ours holds the gate.
  [[nodiscard]] std::optional<GateResults> gated_forward(const Tensor& x, at::TensorList weights,
                                                         const Tensor& bias, const Gate& gate,
                                                         bool keeps_arguments) const;
  [[nodiscard]] std::optional<GateResults> gated_backward(const Tensor& grad, const Tensor& weight,
                                                          const Tensor& x, const Tensor& second,
                                                          const Gate& gate,
                                                          bool wants_product) const;

 private:
  Caller caller_;
};

}  // namespace fusewise::products
