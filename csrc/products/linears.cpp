#include "products/matmul.h"
#include "products/shared_gradient.h"

namespace fusewise::products {
namespace {

struct Linears : torch::autograd::Function<Linears> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static variable_list forward(AutogradContext* ctx, const Tensor& x, at::TensorList weights,
                               at::TensorList biases, Constants<int64_t> places,
                               Constants<Tensor> made, bool shares_gradient) {
    const std::vector<int64_t>& biased = places.values;
    ctx->set_materialize_grads(false);
    ctx->saved_data["biased"] = biased;
    ctx->saved_data["shares_gradient"] = shares_gradient;
    // Like ATen's linear, it saves only what is needed, so that the rest may change in place.
    variable_list saved;
    std::vector<int64_t> forms;
    for (const Tensor& weight : weights) {
      saved.push_back(x.requires_grad() ? weight : Tensor());
      forms.push_back(gradient_form(weight));
    }
    ctx->saved_data["forms"] = forms;
    if (std::ranges::any_of(weights, &Tensor::requires_grad)) saved.push_back(x);
    ctx->save_for_backward(std::move(saved));
    if (!made.values.empty()) return made.values;

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensor rows = as_rows(x);
    variable_list results;
    for (size_t i = 0, b = 0; i < weights.size(); ++i) {
      const bool has_bias = b < biased.size() && size_t(biased[b]) == i;
      const OptionalTensor bias = has_bias ? biases[b++] : OptionalTensor();
      results.push_back(from_rows(Matmul::linear(rows, weights[i], bias), x));
    }
    return results;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const std::vector<int64_t> biased = ctx->saved_data["biased"].toIntVector();
    const std::vector<int64_t> forms = ctx->saved_data["forms"].toIntVector();
    const size_t count = grads.size();
    const Tensor rows = saved.size() > count ? as_rows(saved.back()) : Tensor();
    // In the order of forward's arguments.
    variable_list found(1 + count + biased.size() + 3);
    const bool shares = ctx->saved_data["shares_gradient"].toBool() && grads[0].defined();
    const auto shared = shares ? SharedGradient::of<Linears>(ctx, grads[0]) : std::nullopt;
    const Tensor begun = shared ? shared->find() : Tensor();
    Tensor of_rows = begun.defined() ? as_rows(begun) : Tensor();
    Tensor like;
    for (size_t i = 0; i < count; ++i) {
      if (!grads[i].defined()) continue;
      const Tensor grad = as_rows(like = grads[i]);
      if (ctx->needs_input_grad(0)) of_rows = Matmul::input_gradient(grad, saved[i], of_rows);
      if (ctx->needs_input_grad(1 + i)) {
        found[1 + i] = Matmul::weight_gradient(grad, rows, forms[i]);
      }
      const size_t b = std::ranges::find(biased, int64_t(i)) - biased.begin();
      if (b < biased.size() && ctx->needs_input_grad(1 + count + b)) {
        found[1 + count + b] = Matmul::bias_gradient(grad);
      }
    }
    if (of_rows.defined() && !begun.defined()) {
      found[0] = from_rows(of_rows, like);
      if (shared) shared->begin(found[0]);
    }
    return found;
  }
};

}  // namespace

std::vector<Tensor> linears(const Tensor& x, const std::vector<Tensor>& weights,
                            const std::vector<OptionalTensor>& biases,
                            const std::vector<Tensor>& results) {
  const Present present(biases);
  return Linears::apply(as_saved(x), at::TensorList(weights), present.tensors(),
                        Constants<int64_t>{present.places()}, Constants<Tensor>{results}, false);
}

std::vector<Tensor> separate_linears(const Tensor& x, const std::vector<Tensor>& weights,
                                     const std::vector<OptionalTensor>& biases) {
  const bool shares = weights.size() > 1 && x.requires_grad();
  const Tensor input = shares ? as_saved(x).alias() : as_saved(x);
  std::vector<Tensor> results;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Present bias({biases.at(i)});
    results.push_back(Linears::apply(input, at::TensorList(weights[i]), bias.tensors(),
                                     Constants<int64_t>{bias.places()}, Constants<Tensor>{{}},
                                     shares)[0]);
  }
  return results;
}

}  // namespace fusewise::products
