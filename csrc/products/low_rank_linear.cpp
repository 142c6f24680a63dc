#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "products/fp8/fp8_matmul.h"
#include "products/matmul.h"
#include "tensor/keep.h"

namespace fusewise::products {
namespace {

// Records the layer, whose products its caller computes. `source` is the input of a: x or
// `dropped`. `hidden` is the input of b.
struct LowRankLinear : torch::autograd::Function<LowRankLinear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  enum Input : uint8_t { kX, kWeight, kA, kB, kDropped, kBias, kCall, kInputs };

  struct Call {
    double scaling;
    const Tensor& hidden;
    const Tensor& result;
    const Tensor& keep;           // Undefined, unless `dropped` is x times this.
    const Tensor& weight_scales;  // Undefined, unless the products with the weight are in FP8.
  };

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const Tensor& a, const Tensor& b, const OptionalTensor& dropped,
                        const OptionalTensor& bias, const Call& call) {
    const Tensor& source = dropped ? *dropped : x;
    const auto only_if = [](bool needed, const Tensor& t) { return needed ? t : Tensor(); };
    ctx->save_for_backward({only_if(weight.requires_grad(), x), only_if(x.requires_grad(), weight),
                            only_if(source.requires_grad() || b.requires_grad(), a),
                            only_if(source.requires_grad() || a.requires_grad(), b),
                            only_if(a.requires_grad() || b.requires_grad(), source),
                            only_if(b.requires_grad(), call.hidden),
                            only_if(x.requires_grad(), call.keep),
                            only_if(x.requires_grad(), call.weight_scales)});
    ctx->saved_data["call"] = as_list({call.scaling, dropped.has_value(), bias.has_value(),
                                       gradient_form(weight), gradient_form(a), gradient_form(b)});
    return call.result;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &x = saved[0], &weight = saved[1], &a = saved[2], &b = saved[3];
    const Tensor &source = saved[4], grad = as_rows(grads[0]);
    const c10::ArrayRef<c10::IValue> call = ctx->saved_data["call"].toListRef();
    const double scaling = call[0].toDouble();
    const bool drops = call[1].toBool(), has_bias = call[2].toBool();
    const auto form_of = [&](Input input) { return call[2 + input].toInt(); };
    // An absent tensor has no number among the inputs.
    const auto wants = [&](Input input) {
      return ctx->needs_input_grad(input == kBias && !drops ? kDropped : input);
    };
    const Input source_input = drops ? kDropped : kX;
    variable_list found(kInputs);

    // An FP8 product cannot add to a tensor, so it comes first. A double backward needs 16 bits.
    const bool is_fp8 = wants(kX) && saved[7].defined() && !at::GradMode::is_enabled();
    if (is_fp8) {
      found[kX] = fp8::input_gradient(fp8::quantised(grad), fp8::transposed(weight, saved[7]),
                                      grad.scalar_type());
    }
    if (wants(kB)) {
      // The saved one has no history, which a double backward needs.
      const Tensor hidden = at::GradMode::is_enabled() ? as_rows(source).mm(a.t()) : saved[5];
      found[kB] = Matmul::weight_gradient(grad, hidden, form_of(kB), scaling);
    }
    if (wants(kA) || wants(source_input)) {
      const Tensor of_hidden = scaled_product(grad, b, scaling);
      if (wants(kA)) found[kA] = Matmul::weight_gradient(of_hidden, as_rows(source), form_of(kA));
      if (wants(source_input)) {
        found[source_input] = Matmul::input_gradient(of_hidden, a, found[source_input]);
      }
    }
    if (wants(kWeight))
      found[kWeight] = Matmul::weight_gradient(grad, as_rows(x), form_of(kWeight));
    if (has_bias && wants(kBias)) found[kBias] = Matmul::bias_gradient(grad);
    const Tensor& keep = saved[6];
    if (keep.defined() && found[kDropped].defined() && !at::areAnyTensorSubclassLike({grad})) {
      // Past the dropout's own node, so that the large product can add it.
      const Tensor of_dropped = from_rows(std::exchange(found[kDropped], {}), grads[0]);
      const Tensor kept = as_rows(ops::kept_of(of_dropped, keep));
      found[kX] = is_fp8 ? found[kX].add_(kept) : kept;
    }
    if (wants(kX) && !is_fp8) found[kX] = Matmul::input_gradient(grad, weight, found[kX]);
    for (const Input input : {kX, kDropped}) {
      if (found[input].defined()) found[input] = from_rows(found[input], grads[0]);
    }
    return found;
  }
};

// Such as selective checkpointing, which may replay any op's result but not a write into it.
bool are_ops_watched() {
  return c10::impl::dispatch_mode_enabled() ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch);
}

}  // namespace

Tensor low_rank_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& dropped_input, const Tensor& a, const Tensor& b,
                       double scaling, const std::optional<std::vector<Tensor>>& fp8_input,
                       const OptionalTensor& given_keep) {
  const Tensor x = as_saved(input);
  const Tensor keep = given_keep.value_or(Tensor());
  OptionalTensor dropped = dropped_input ? as_saved(*dropped_input) : OptionalTensor();
  if (keep.defined()) dropped = ops::kept_of(x, keep);
  const bool fills_later = !are_ops_watched();
  const fp8::Rows fp8_rows = fp8_input ? fp8::Input(*fp8_input).rows : fp8::Rows{};
  const fp8::Rows fp8_weight = fp8_input ? fp8::quantised(weight) : fp8::Rows{};
  Tensor rows, hidden, result_rows, result;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    rows = as_rows(x);
    hidden = (dropped ? as_rows(*dropped) : rows).mm(a.t());
    if (fills_later) {
      result_rows = rows.new_empty_symint({rows.sym_size(0), weight.sym_size(0)});
      result = from_rows(result_rows, x);
    } else {
      // A copy, since the caller may change it in place, and a product may have been kept.
      const Tensor base = fp8_input ? fp8::linear(fp8_rows, fp8_weight, bias, x.scalar_type())
                                    : Matmul::linear(rows, weight, bias);
      result = from_rows(base.addmm(hidden, b.t(), /*beta=*/1, scaling), x).clone();
    }
  }
  result =
      LowRankLinear::apply(x, weight, a, b, dropped, bias,
                           LowRankLinear::Call{scaling, hidden, result, keep, fp8_weight.scales});
  if (!fills_later) return result;

  // Only now, since a checkpoint stops recomputing once its last node has saved its tensors.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (fp8_input) {
    fp8::linear_into(result_rows, fp8_rows, fp8_weight, bias);
    result_rows.addmm_(hidden, b.t(), /*beta=*/1, scaling);
  } else if (bias) {
    // The large product may cancel most of the bias, which must not be rounded before that.
    Matmul::linear_into(result_rows, rows, weight, bias);
    result_rows.addmm_(hidden, b.t(), /*beta=*/1, scaling);
  } else {
    // The large product comes last, since it reads its addend while it computes.
    result_rows.addmm_(hidden, b.t(), /*beta=*/0, scaling);
    Matmul::linear_into(result_rows, rows, weight);
  }
  return result;
}

}  // namespace fusewise::products
