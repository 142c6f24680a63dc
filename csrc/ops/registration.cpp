// Registers every op with the dispatcher. The Python package adds the vmap and DTensor rules, and
// the fallback for other devices.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_neg_view.h>
#include <torch/library.h>

#include "ops/autograd.h"
#include "ops/checks.h"

namespace fusewise::ops {

Op::Op(Signature signature) : signature_(std::move(signature)) {
  const c10::FunctionSchema parsed = torch::schema(schema(false).c_str());
  for (const c10::Argument& argument : parsed.arguments()) {
    names_.push_back(argument.name());
    const c10::Type& type = *argument.type();
    if (type.isSubtypeOf(*c10::OptionalType::ofTensor()) || type == *c10::NumberType::get()) ++inputs_;
  }
}

Op::~Op() = default;

std::string Op::schema(bool with_outs) const {
  const auto& [name, parameters, results, outs, overload] = signature_;
  if (!with_outs) {
    std::string returns = "Tensor";
    for (int r = 1; r < results; ++r) returns += ", Tensor";
    return c10::str(name, overload.empty() ? "" : ".", overload, "(", parameters, ") -> ",
                    results > 1 ? "(" + returns + ")" : returns);
  }
  std::string written = parameters.find('*') == std::string::npos ? ", *" : "";
  for (size_t i = 0; i < outs.size(); ++i) written += c10::str(", Tensor(", char('a' + i), "!) ", outs[i]);
  // torch.compile cannot functionalise a custom op that returns its own argument.
  return c10::str(name, ".", overload, overload.empty() ? "" : "_", "out(", parameters, written, ") -> ()");
}

int Op::position_of(std::string_view argument) const {
  const auto found = std::find(names_.begin(), names_.end(), argument);
  return found == names_.end() ? -1 : int(found - names_.begin());
}

Tensors Op::compose(const Call& call) const {
  fail(call, "is for inference, and cannot be differentiated");
}

void Op::bind(const c10::OperatorHandle& handle) {
  handle_ = std::make_unique<c10::OperatorHandle>(handle);
}

namespace {

Tensors pop_results(const Op& op, Stack& stack) {
  Tensors results;
  const auto first = stack.end() - op.signature().results;
  for (auto result = first; result != stack.end(); ++result) results.push_back(std::move(*result).toTensor());
  stack.erase(first, stack.end());
  return results;
}

// One call on the dispatcher's stack, whose arguments give way to its results.
class Frame {
 public:
  Frame(const Op& op, size_t outs, const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack)
      : op_(op), outs_(outs), handle_(handle), keys_(keys), stack_(stack) {}

  [[nodiscard]] Call call() const {
    const Args all = torch::jit::last(stack_, op_.arguments() + outs_);
    return {op_, all.slice(0, op_.arguments()), all.slice(op_.arguments())};
  }

  [[nodiscard]] c10::IValue& argument(size_t position) const {
    return torch::jit::peek(stack_, position, op_.arguments() + outs_);
  }

  void finish(Tensors results) const {
    torch::jit::drop(stack_, op_.arguments() + outs_);
    if (outs_ > 0) return;
    for (Tensor& result : results) stack_.emplace_back(std::move(result));
  }

  void pass_below(c10::DispatchKey key) const {
    handle_.redispatchBoxed(keys_ & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), &stack_);
  }

  void pass_below_autograd() const {
    const at::AutoDispatchBelowAutograd guard;
    handle_.redispatchBoxed(keys_ & c10::after_autograd_keyset, &stack_);
  }

  // Runs the kernel on a copy of the arguments.
  [[nodiscard]] Tensors results_below_autograd() const {
    Stack copy = call().args.vec();
    Frame(op_, outs_, handle_, keys_, copy).pass_below_autograd();
    return pop_results(op_, copy);
  }

 private:
  const Op& op_;
  size_t outs_;
  const c10::OperatorHandle& handle_;
  c10::DispatchKeySet keys_;
  Stack& stack_;
};

void run(const Frame& frame) {
  const Call call = frame.call();
  frame.finish(call.op.run(call));
}

void compose(const Frame& frame) {
  const Call call = frame.call();
  frame.finish(call.op.compose(call));
}

void differentiate(const Frame& frame) {
  const Call call = frame.call();
  const InputMask wanted = needing_gradients(call.args);
  const bool tangents = having_tangents(call.args) != 0;
  if (wanted == 0 && !tangents) return frame.pass_below_autograd();
  const auto& op = static_cast<const PublicOp&>(call.op);
  const auto kernel = [&] { return frame.results_below_autograd(); };
  const auto fused = [&] { return wanted == 0 ? kernel() : record(op, call, wanted, kernel); };
  frame.finish(tangents ? op.with_tangents(call, fused) : fused());
}

void differentiate_backward(const Frame& frame) {
  const Args args = frame.call().args;
  if ((needing_gradients(args) | having_tangents(args)) == 0) return frame.pass_below_autograd();
  compose(frame);
}

void refuse_gradients(const Frame& frame) {
  const Call call = frame.call();
  const auto refuse = [&](Args tensors, const auto& name_of) {
    const InputMask found = needing_gradients(tensors) | having_tangents(tensors);
    if (found == 0) return;
    fail(call, name_of(std::countr_zero(found)), " needs a gradient, but a call with out= has none; ",
         "leave out= away, or detach it");
  };
  refuse(call.args, [&](int i) { return call.op.name_of(i); });
  refuse(call.outs, [&](int i) { return call.op.signature().outs[i]; });
  frame.pass_below_autograd();
}

void bump_versions(const Frame& frame) {
  const Call call = frame.call();
  Tensors outs;
  for (size_t i = 0; i < call.outs.size(); ++i) {
    outs.push_back(call.outs[i].toTensor());
    if (outs.back().is_inference() && !c10::InferenceMode::is_enabled()) {
      fail(call, call.op.signature().outs[i], " is an inference tensor, which can be written only in inference mode");
    }
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    frame.pass_below(c10::DispatchKey::ADInplaceOrView);
  }
  for (const Tensor& out : outs) out.unsafeGetTensorImpl()->bump_version();
}

// torch's own handling of lazily negated views expects an op to return what it writes.
void resolve_negations(const Frame& frame) {
  const Call call = frame.call();
  for (int i = 0; i < call.op.inputs(); ++i) {
    if (const Tensor* input = call.tensor(i)) frame.argument(i) = input->resolve_neg();
  }
  Tensors negated;
  for (size_t i = 0; i < call.outs.size(); ++i) {
    if (!call.outs[i].toTensor().is_neg()) continue;
    negated.push_back(at::_neg_view(call.outs[i].toTensor()));
    frame.argument(call.args.size() + i) = negated.back();
  }
  frame.pass_below(c10::DispatchKey::Negative);
  for (const Tensor& out : negated) out.neg_();
}

using Handler = void (*)(const Frame&);

class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(const Op& op, size_t outs, Handler handler) : op_(op), outs_(outs), handler_(handler) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) const {
    handler_(Frame(op_, outs_, handle, keys, *stack));
  }

 private:
  const Op& op_;
  size_t outs_;
  Handler handler_;
};

using Handlers = std::vector<std::pair<c10::DispatchKey, Handler>>;

void define(torch::Library& library, Op& op, bool with_outs, Handlers handlers) {
  c10::FunctionSchema schema = torch::schema(op.schema(with_outs).c_str());
  const c10::OperatorName name("fusewise::" + schema.name(), schema.overload_name());
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  if (!with_outs) op.bind(c10::Dispatcher::singleton().findSchema(name).value());

  handlers.emplace_back(c10::DispatchKey::CPU, run);
  handlers.emplace_back(c10::DispatchKey::Meta, run);
#ifdef FUSEWISE_WITH_CUDA
  handlers.emplace_back(c10::DispatchKey::CUDA, run);
#endif
  const size_t outs = with_outs ? op.signature().outs.size() : 0;
  for (const auto& [key, handler] : handlers) {
    auto kernel = std::make_unique<BoxedKernel>(op, outs, handler);
    library.impl(c10::toString(name).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

}  // namespace

Tensors Op::dispatch(Stack stack) const {
  handle_->callBoxed(stack);
  return pop_results(*this, stack);
}

TORCH_LIBRARY(fusewise, library) {
  using c10::DispatchKey;
  // Never destroyed: an autograd graph may outlive the library's statics.
  static Ops& ops = *new Ops;
  add_map_ops(ops);
  for (const auto& op : ops) define(library, *op, false, {{DispatchKey::Autograd, differentiate}});
  // torch.ops tries the overloads in this order, and pays for every one that does not match.
  for (const auto& op : ops) {
    if (!op->signature().outs.empty()) {
      define(library, *op, true,
             {{DispatchKey::Autograd, refuse_gradients},
              {DispatchKey::ADInplaceOrView, bump_versions},
              {DispatchKey::Negative, resolve_negations}});
    }
    if (Op* backward = op->backward_op()) {
      define(library, *backward, false,
             {{DispatchKey::Autograd, differentiate_backward},
              {DispatchKey::Batched, compose},
              {DispatchKey::FuncTorchBatched, compose},
              {DispatchKey::CompositeExplicitAutograd, compose}});
    }
  }
}

}  // namespace fusewise::ops
