// The autograd nodes of FP8 layers, as ops that a compiler traces through. They keep an input only
// in FP8, and quantise a weight again in backward, since a copy of each would add to the peak.
#include "products/fp8/fp8_matmul.h"
#include "products/gated_op.h"
#include "products/matmul.h"
#include "products/shared_gradient.h"

namespace fusewise::products::fp8 {
namespace {

// An FP8 product cannot add to a tensor. For a layer of fewer outputs, a pass that adds would cost
// more than FP8 saves.
constexpr int64_t kFewestOutputsToAdd = 1536;

// With `shares`, other such nodes follow the same alias of the input (shared_gradient.h).
struct Linear : torch::autograd::Function<Linear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, const Input& input, at::ScalarType dtype,
                        bool shares) {
    const Rows rounded = quantised(weight);
    const Transposed kept = weight.requires_grad() ? input.transposed : Transposed{};
    ctx->save_for_backward(
        {x.requires_grad() ? weight : Tensor(), rounded.scales, kept.values, kept.scales});
    ctx->saved_data["call"] = as_list({bias.has_value(), weight.scalar_type(), shares});
    return from_rows(linear(input.rows, rounded, bias, dtype), x);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    refuse_double_backward();
    const variable_list saved = ctx->get_saved_variables();
    const c10::ArrayRef<c10::IValue> call = ctx->saved_data["call"].toListRef();
    variable_list found(6);
    const Tensor grad = as_rows(grads[0]);
    if (call[0].toBool() && ctx->needs_input_grad(2)) found[2] = Matmul::bias_gradient(grad);
    if (!ctx->needs_input_grad(0) && !ctx->needs_input_grad(1)) return found;
    const Rows rounded = quantised(grad);
    if (ctx->needs_input_grad(1)) {
      found[1] = weight_gradient(transposed(rounded), {saved[2], saved[3]}, call[1].toScalarType());
    }
    if (!ctx->needs_input_grad(0)) return found;
    const auto shared = call[2].toBool() ? SharedGradient::of<Linear>(ctx, grad) : std::nullopt;
    const Tensor begun = shared ? shared->find() : Tensor();
    const Tensor& weight = saved[0];
    if (begun.defined() && begun.dtype() == weight.dtype() &&
        weight.size(0) < kFewestOutputsToAdd) {
      static_cast<void>(Matmul::input_gradient(grad, weight, as_rows(begun)));
      return found;
    }
    found[0] = from_rows(input_gradient(rounded, transposed(weight, saved[1]), grad.scalar_type()),
                         grads[0]);
    if (shared && !begun.defined()) shared->begin(found[0]);
    return found;
  }
};

// One or two layers of x, a gate, and the layer `down`. Either end may be absent: without the
// first, x and `up` are the gate's own arguments. Between the products, only what the gate reads
// has 16 bits.
struct Mlp : torch::autograd::Function<Mlp> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  // The inputs, and then the further tensors that are saved.
  enum Place : uint8_t {
    kX,
    kUp,
    kFirst,
    kSecond,
    kBias,
    kDown,
    kDownBias,
    kInputs,
    kFirstScales = kInputs,
    kSecondScales,
    kDownScales,
    kHiddenScales,
    kTransposed,
    kTransposedScales,
    kPlaces
  };

  struct Call {
    const std::vector<int64_t>& places;
    const std::optional<Input>& input;
    const Gate& options;
    at::ScalarType dtype;
    bool records;
  };

  static Tensor forward(AutogradContext* ctx, at::TensorList inputs, const Call& call) {
    variable_list t(kPlaces);
    for (size_t i = 0; i < inputs.size(); ++i) t[call.places[i]] = inputs[i];
    const Tensor x = t[kX];
    for (int i = 0; i < 2 && t[kFirst + i].defined(); ++i) {
      const Input& input = call.input.value();
      const Rows weight = quantised(t[kFirst + i]);
      t[kX + i] = linear(input.rows, weight, {}, call.dtype);
      t[kFirstScales + i] = weight.scales;
      t[kTransposed] = input.transposed.values;
      t[kTransposedScales] = input.transposed.scales;
    }
    Tensor y;
    if (t[kDown].defined()) {
      const Rows hidden = quantised_gate(gate_inputs(t, call.options));
      if (!call.records) t[kX] = t[kUp] = Tensor();
      const Rows down = quantised(t[kDown]);
      const Tensor down_bias = std::exchange(t[kDownBias], {});
      y = linear(hidden, down, down_bias.defined() ? down_bias : OptionalTensor(), call.dtype);
      t[kHiddenScales] = hidden.scales;
      t[kDownScales] = down.scales;
    } else {
      const GateInputs gate = gate_inputs(t, call.options);
      y = gate.gate().forward(gate.x, gate.second());
    }
    ctx->save_for_backward(std::move(t));
    ctx->saved_data["places"] = call.places;
    call.options.save(ctx);
    return from_rows(y, x);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    refuse_double_backward();
    const std::vector<int64_t> places = ctx->saved_data["places"].toIntVector();
    Backward pass{ctx->get_saved_variables(), Gate(ctx), grads[0]};
    for (size_t i = 0; i < places.size(); ++i) pass.wants[places[i]] = ctx->needs_input_grad(i);
    pass.run();
    variable_list found(places.size() + 1);
    for (size_t i = 0; i < places.size(); ++i) found[i] = pass.found[places[i]];
    return found;
  }

  static GateInputs gate_inputs(const variable_list& t, const Gate& options) {
    return {as_rows(t[kX]), t[kUp].defined() ? as_rows(t[kUp]) : Tensor(), t[kBias], options};
  }

  struct Backward {
    variable_list t;
    Gate options;
    Tensor grad;
    std::array<bool, kInputs> wants = {};
    std::array<Tensor, kInputs> found = {};

    void run() {
      const GateInputs gate = gate_inputs(t, options);
      const bool goes_on = std::any_of(wants.begin(), wants.begin() + kDown, std::identity());
      if (wants[kDownBias]) found[kDownBias] = Matmul::bias_gradient(as_rows(grad));
      const Rows of_down = t[kDown].defined() ? quantised(grad) : Rows{};
      GateGradient made;
      if (goes_on) {
        const Tensor of_hidden =
            t[kDown].defined()
                ? input_gradient(of_down, transposed(t[kDown], t[kDownScales]), grad.scalar_type())
                : as_rows(grad);
        if (t[kFirst].defined()) {
          made =
              quantised_gate_backward(of_hidden, gate, wants[kDown] ? t[kHiddenScales] : Tensor());
        } else {
          through_gate(gate, of_hidden);
        }
      }
      if (wants[kDown]) {
        const Transposed hidden = transposed(
            made.result.values.defined() ? std::exchange(made.result, {}) : quantised_gate(gate));
        found[kDown] = weight_gradient(transposed(of_down), hidden, t[kDown].scalar_type());
      }
      if (made.of_arguments.values.defined()) through_layers(std::move(made.of_arguments));
    }

    void through_gate(const GateInputs& gate, const Tensor& of_hidden) {
      const auto [of_x, of_second] = gate.gate().backward(of_hidden, gate.x, gate.second(),
                                                          wants[kX], wants[kUp] || wants[kBias]);
      if (wants[kX]) found[kX] = from_rows(of_x, grad);
      if (wants[kUp]) found[kUp] = from_rows(of_second, grad);
      if (wants[kBias]) found[kBias] = of_second;
    }

    // Two layers count as one whose weights are stacked.
    void through_layers(Rows of_arguments) {
      const size_t count = t[kSecond].defined() ? 2 : 1;
      if (wants[kX]) {
        const Transposed stacked = transposed({&t[kFirst], count}, {&t[kFirstScales], count});
        found[kX] = from_rows(input_gradient(of_arguments, stacked, grad.scalar_type()), grad);
      }
      if (!wants[kFirst] && !wants[kSecond] && !wants[kBias]) return;
      const Transposed both = transposed(std::exchange(of_arguments, {}));
      if (wants[kBias]) found[kBias] = bias_gradient(both);
      const c10::SymInt rows = t[kFirst].sym_size(0);
      for (const Place layer : {kFirst, kSecond}) {
        if (!wants[layer]) continue;
        found[layer] =
            weight_gradient(both.narrow(layer == kFirst ? 0 : rows, rows),
                            {t[kTransposed], t[kTransposedScales]}, t[layer].scalar_type());
      }
    }
  };
};

// `rows` are those of x, if its producer has made them.
std::vector<Tensor> input_op(const Tensor& x, at::TensorList rows, bool transposes) {
  const Rows own = rows.empty() ? quantised(x) : Rows{rows[0].detach(), rows[1].detach()};
  if (!transposes) return {own.values, own.scales};
  const Transposed columns = transposed(own);
  return {own.values, own.scales, columns.values, columns.scales};
}

std::vector<Tensor> linears_op(const Tensor& x, at::TensorList input, at::TensorList weights,
                               const c10::List<OptionalTensor>& biases, at::ScalarType dtype) {
  const bool shares = weights.size() > 1 && x.requires_grad() && x.scalar_type() == dtype;
  const Tensor source = shares ? x.alias() : x;
  std::vector<Tensor> results(weights.size());
  // The last node runs first in backward, and the first layer is usually the widest.
  for (size_t i = weights.size(); i-- > 0;) {
    results[i] = Linear::apply(source, weights[i], biases.get(i), Input(input), dtype, shares);
  }
  return results;
}

c10::IValue mlp_op(Args args, const Gate& options) {
  std::vector<OptionalTensor> tensors;
  for (const c10::IValue& given : args.slice(0, Mlp::kInputs)) {
    tensors.push_back(given.toOptional<Tensor>());
  }
  const Present present(tensors);
  const std::vector<Tensor> list = args[Mlp::kInputs].toTensorVector();
  const std::optional<Input> input = list.empty() ? std::nullopt : std::optional(Input(list));
  const bool records =
      at::GradMode::is_enabled() && std::ranges::any_of(present.tensors(), &Tensor::requires_grad);
  return Mlp::apply(present.tensors(), Mlp::Call{present.places(), input, options,
                                                 args[Mlp::kInputs + 1].toScalarType(), records});
}

}  // namespace

void define_node_ops(torch::Library& library) {
  constexpr auto kKey = c10::DispatchKey::CompositeImplicitAutograd;
  library.def("_fp8_input(Tensor x, Tensor[] rows, bool transposes) -> Tensor[]",
              torch::dispatch(kKey, input_op), {at::Tag::pt2_compliant_tag});
  library.def(
      "_fp8_linears(Tensor x, Tensor[] input, Tensor[] weights, Tensor?[] biases, ScalarType "
      "dtype) -> Tensor[]",
      torch::dispatch(kKey, linears_op), {at::Tag::pt2_compliant_tag});
  define_gated<mlp_op>(library, "_fp8_mlp",
                       "Tensor x, Tensor? up, Tensor? first, Tensor? second, Tensor? bias, "
                       "Tensor? down, Tensor? down_bias, Tensor[] input, ScalarType dtype",
                       "Tensor", kKey);
}

}  // namespace fusewise::products::fp8
