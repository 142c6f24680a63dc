#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "nodes/common.h"

namespace fusewise::nodes {
namespace {

// `mm` has no alpha.
Tensor scaled_product(const Tensor& left, const Tensor& right, double scaling) {
  return left.new_empty({}).addmm(left, right, /*beta=*/0, scaling);
}

// It leaves the layer's result uninitialised. The input of b is a second result, so that backward
// can be differentiated.
struct LowRankLinear : torch::autograd::Function<LowRankLinear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  enum Input : uint8_t { kX, kWeight, kA, kB, kDropped, kBias, kScaling, kMade, kInputs };
  // The saved tensors have these places too, as far as b.
  static constexpr int kInputOfA = 4, kInputOfB = 5;

  static variable_list forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                               const Tensor& a, const Tensor& b, const OptionalTensor& dropped,
                               const OptionalTensor& bias, double scaling, Tensor* made) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensor& source = dropped ? *dropped : x;
    const Tensor& hidden = *made = from_rows(as_rows(source).mm(a.t()), x);
    const auto only_if = [](bool needed, const Tensor& t) { return needed ? t : Tensor(); };
    ctx->save_for_backward({only_if(weight.requires_grad(), x), only_if(x.requires_grad(), weight),
                            only_if(source.requires_grad(), a),
                            only_if(source.requires_grad() || a.requires_grad(), b),
                            only_if(a.requires_grad(), source),
                            only_if(b.requires_grad(), hidden)});
    ctx->set_materialize_grads(false);
    ctx->saved_data["call"] =
        as_list({scaling, dropped.has_value(), bias.has_value(), is_row_major(weight)});
    c10::SymDimVector sizes(x.sym_sizes());
    sizes.back() = weight.sym_size(0);
    return {x.new_empty_symint(sizes), hidden};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> call = ctx->saved_data["call"].toListRef();
    const double scaling = call[0].toDouble();
    const bool drops = call[1].toBool(), has_bias = call[2].toBool(), row_major = call[3].toBool();
    const Input source = drops ? kDropped : kX;
    const auto wants = [&](int input) { return ctx->needs_input_grad(input); };
    const auto rows_of = [](const Tensor& t) { return t.defined() ? as_rows(t) : t; };
    const Tensor grad = rows_of(grads[0]);
    variable_list found(kInputs);

    Tensor of_hidden = rows_of(grads[1]);
    if (grad.defined() && (wants(source) || wants(kA))) {
      const Tensor through_b = scaled_product(grad, saved[kB], scaling);
      of_hidden = of_hidden.defined() ? of_hidden.add(through_b) : through_b;
    }
    if (of_hidden.defined()) {
      if (wants(kA)) found[kA] = of_hidden.t().mm(as_rows(saved[kInputOfA]));
      if (wants(source)) found[source] = of_hidden.mm(saved[kA]);
    }
    if (grad.defined()) {
      if (wants(kB)) found[kB] = scaled_product(grad.t(), as_rows(saved[kInputOfB]), scaling);
      if (wants(kWeight)) found[kWeight] = weight_gradient(grad, as_rows(saved[kX]), row_major);
      // An absent tensor has no number among the inputs.
      if (has_bias && wants(drops ? kBias : kBias - 1)) found[kBias] = bias_gradient(grad);
      if (wants(kX)) {
        // Backward may run under an autocast that forward did not.
        found[kX] = drops ? grad.mm(saved[kWeight])
                          : found[kX].to(grad.scalar_type()).addmm_(grad, saved[kWeight]);
      }
    }
    const Tensor& like = grads[grad.defined() ? 0 : 1];
    for (const Input input : {kX, kDropped}) {
      if (found[input].defined()) found[input] = from_rows(found[input], like);
    }
    return found;
  }
};

}  // namespace

Tensor low_rank_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& dropped, const Tensor& a, const Tensor& b,
                       double scaling) {
  const Tensor input = as_saved(x);
  const OptionalTensor source = dropped ? OptionalTensor(as_saved(*dropped)) : std::nullopt;
  Tensor y, hidden;
  try {
    y = LowRankLinear::apply(input, weight, a, b, source, bias, scaling, &hidden)[0];
  } catch (...) {
    // A checkpoint stops by throwing. The unfinished node and its result then hold each other.
    if (hidden.defined()) hidden.detach_();
    throw;
  }

  // The products come after the node is complete, since a checkpoint may stop recomputing there.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor rows = as_rows(input);
  hidden = as_rows(hidden);
  Tensor result = as_rows(y);
  if (c10::impl::dispatch_mode_enabled()) {
    // Such as selective checkpointing, which keeps only products that are new tensors.
    result.copy_(at::linear(rows, weight, bias).addmm(hidden, b.t(), /*beta=*/1, scaling));
  } else if (bias) {
    // The large product may cancel most of the bias, which must not be rounded before that.
    at::addmm_out(result, *bias, rows, weight.t()).addmm_(hidden, b.t(), /*beta=*/1, scaling);
  } else {
    // The large product hides the time that it takes to read the addend.
    result.addmm_(hidden, b.t(), /*beta=*/0, scaling).addmm_(rows, weight.t());
  }
  return y;
}

}  // namespace fusewise::nodes
