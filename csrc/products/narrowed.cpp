#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "products/common.h"

namespace fusewise::products {

Tensor narrowed(const Tensor& weight, at::ScalarType dtype) {
  // Selective checkpointing may keep an op's result, which must then get no history from here.
  if (c10::impl::dispatch_mode_enabled()) return weight.to(dtype);
  static const c10::OperatorHandle kTimes =
      c10::Dispatcher::singleton().findSchemaOrThrow("fusewise::mul", "Scalar");
  Stack stack{weight, 1, dtype};
  {
    const at::NoGradGuard unrecorded;
    kTimes.callBoxed(stack);
  }
  Tensor copy = std::move(stack[0]).toTensor();
  if (weight.requires_grad() && at::GradMode::is_enabled()) {
    // Autograd casts a gradient to the dtype that its edge has, and that of an alias is float32.
    torch::autograd::impl::set_gradient_edge(copy,
                                             torch::autograd::impl::gradient_edge(weight.alias()));
  }
  return copy;
}

}  // namespace fusewise::products
