#include "products/common.h"

namespace fusewise::products {
namespace {

// x, the parameters with None in the places of absent ones, and the options.
Stack norm_arguments(at::TensorList tensors, const std::vector<int64_t>& places, int64_t parameters,
                     c10::ArrayRef<c10::IValue> options) {
  Stack stack(1 + parameters);
  stack[0] = tensors[0];
  for (size_t i = 0; i < places.size(); ++i) stack[1 + places[i]] = tensors[1 + i];
  stack.insert(stack.end(), options.begin(), options.end());
  return stack;
}

struct ForkedNorm : torch::autograd::Function<ForkedNorm> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  struct Call {
    const std::string& norm;
    const std::vector<int64_t>& places;
    int64_t parameters;
    const Stack& options;
  };

  static variable_list forward(AutogradContext* ctx, at::TensorList tensors, const Call& call) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward(tensors.vec());
    // Compiled autograd takes no list of lists.
    ctx->saved_data["call"] = as_list({call.norm, call.parameters});
    ctx->saved_data["places"] = call.places;
    ctx->saved_data["options"] = as_list(call.options);
    Stack stack = norm_arguments(tensors, call.places, call.parameters, call.options);
    op_named(call.norm).callBoxed(stack);
    // As no view, which autograd would refuse to use once x has changed in place.
    return {stack[0].toTensor(), tensors[0].detach()};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list tensors = ctx->get_saved_variables();
    variable_list found(tensors.size() + 1);
    if (!grads[0].defined()) {
      found[0] = grads[1];
      return found;
    }
    const c10::ArrayRef<c10::IValue> call = ctx->saved_data["call"].toListRef();
    const std::vector<int64_t> places = ctx->saved_data["places"].toIntVector();
    const auto place_of = [&](size_t i) { return i == 0 ? 0 : 1 + places[i - 1]; };
    int64_t wanted = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      wanted |= int64_t{ctx->needs_input_grad(i)} << place_of(i);
    }
    Stack stack =
        norm_arguments(tensors, places, call[1].toInt(), ctx->saved_data["options"].toListRef());
    stack.insert(stack.begin(), {grads[0], ops::boxed(grads[1])});
    stack.back() = wanted;  // In place of out_dtype.
    op_named("_" + call[0].toStringRef() + "_backward").callBoxed(stack);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (ctx->needs_input_grad(i)) found[i] = stack[place_of(i)].toTensor();
    }
    return found;
  }
};

}  // namespace

std::vector<Tensor> forked_norm(const std::string& norm, const Tensor& x,
                                const std::vector<OptionalTensor>& parameters,
                                const Stack& options) {
  const Present present(parameters);
  std::vector<Tensor> tensors{x};
  tensors.insert(tensors.end(), present.tensors().begin(), present.tensors().end());
  const ForkedNorm::Call call{norm, present.places(), int64_t(parameters.size()), options};
  return ForkedNorm::apply(at::TensorList(tensors), call);
}

}  // namespace fusewise::products
