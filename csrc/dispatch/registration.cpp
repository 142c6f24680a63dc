// Registers every op with the dispatcher. The Python package adds the vmap and DTensor rules, and
// the fallback for other devices.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_neg_view.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "call/checks.h"
#include "dispatch/autograd.h"
#include "dispatch/backward_op.h"
#include "tensor/device_context.h"
#include "tensor/keep.h"

namespace fusewise::ops {

namespace {

// One call on the dispatcher's stack, whose arguments give way to its results.
class Frame {
 public:
  Frame(const Op& op, size_t outs, const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
        Stack& stack)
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
    handle_.redispatchBoxed(keys_ & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key),
                            &stack_);
  }

  void pass_below_autograd() const {
    const at::AutoDispatchBelowAutograd guard;
    handle_.redispatchBoxed(keys_ & c10::after_autograd_keyset, &stack_);
  }

  // Runs the kernel on a copy of the arguments.
  [[nodiscard]] Tensors results_below_autograd() const {
    Stack copy = call().args.vec();
    Frame(op_, outs_, handle_, keys_, copy).pass_below_autograd();
    return op_.pop_results(copy);
  }

 private:
  const Op& op_;
  size_t outs_;
  const c10::OperatorHandle& handle_;
  c10::DispatchKeySet keys_;
  Stack& stack_;
};

// A schema cannot return an undefined tensor, so an empty one stands for a gradient not wanted.
Tensors fill_unwanted(Tensors results, c10::function_ref<Tensor()> empty) {
  for (Tensor& result : results) {
    if (!result.defined()) result = empty();
  }
  return results;
}

void run(const Frame& frame) {
  const Call call = frame.call();
  const DeviceContext context(call);
  frame.finish(fill_unwanted(call.op.run(call, context),
                             [&] { return context.empty({c10::SymInt(0)}, at::kFloat); }));
}

Tensors decomposition(const Call& call) {
  return fill_unwanted(call.op.decompose(call),
                       [&] { return any_gradient(call).new_empty({0}, at::kFloat); });
}

void decompose(const Frame& frame) { frame.finish(decomposition(frame.call())); }

// On a device without kernels. A compiled graph relies on the strides that Meta has promised it.
void decompose_with_strides(const Frame& frame) {
  const Call call = frame.call();
  Tensors results = decomposition(call);
  Stack on_meta = call.args.vec();
  for (int i = 0; i < call.op.inputs(); ++i) {
    if (const Tensor* input = call.tensor(i)) {
      on_meta[i] =
          at::empty_strided(input->sizes(), input->strides(), input->options().device(at::kMeta));
    }
  }
  const Call meta_call{call.op, on_meta};
  const Tensors promised = call.op.run(meta_call, DeviceContext(meta_call));
  for (size_t r = 0; r < results.size(); ++r) {
    if (!promised[r].defined() || promised[r].strides() == results[r].strides()) continue;
    results[r] =
        results[r].new_empty_strided(promised[r].sizes(), promised[r].strides()).copy_(results[r]);
  }
  frame.finish(std::move(results));
}

// Inductor loses the offset of a view that a custom op writes to, so under functionalisation the
// `out` overload is the op that returns its results, followed by copies.
void write_by_copying(const Frame& frame) {
  const Call call = frame.call();
  const Tensors results = call.op.dispatch(call.args.vec());
  for (int r = 0; r < int(results.size()); ++r) {
    check_out(call, r, results[r].sym_sizes(), results[r].scalar_type());
    const c10::Device device = call.outs[r].toTensor().device();
    if (device == results[r].device()) continue;
    fail(call, call.op.result(r).name, " is on ", device, ", but must be on ", results[r].device());
  }
  for (size_t r = 0; r < results.size(); ++r) call.outs[r].toTensor().copy_(results[r]);
  frame.finish({});
}

void switch_overload(const Frame& frame) {
  const Call call = frame.call();
  frame.finish(static_cast<const PublicOp&>(call.op).compiled_as()->dispatch(call.args.vec()));
}

void differentiate(const Frame& frame) {
  const Call call = frame.call();
  const InputMask output_mask = needing_gradients(call.args);
  const bool tangents = having_tangents(call.args) != 0;
  if (output_mask == 0 && !tangents) return frame.pass_below_autograd();
  const auto& op = static_cast<const PublicOp&>(call.op);
  const auto kernel = [&] { return frame.results_below_autograd(); };
  frame.finish(output_mask == 0 ? op.with_tangents(call, kernel)
                                : record(op, call, output_mask, tangents, kernel));
}

void differentiate_backward(const Frame& frame) {
  const Args args = frame.call().args;
  if ((needing_gradients(args) | having_tangents(args)) == 0) return frame.pass_below_autograd();
  decompose(frame);
}

void refuse_gradients(const Frame& frame) {
  const Call call = frame.call();
  const auto refuse = [&](Args tensors, const auto& name_of) {
    const InputMask found = needing_gradients(tensors) | having_tangents(tensors);
    if (found == 0) return;
    fail(call, name_of(std::countr_zero(found)),
         " needs a gradient, but a call with out= has none; ", "leave out= away, or detach it");
  };
  refuse(call.args, [&](int i) { return call.op.name_of(i); });
  refuse(call.outs, [&](int i) { return call.op.result(i).name; });
  frame.pass_below_autograd();
}

void bump_versions(const Frame& frame) {
  const Call call = frame.call();
  Tensors outs;
  for (size_t i = 0; i < call.outs.size(); ++i) {
    outs.push_back(call.outs[i].toTensor());
    if (outs.back().is_inference() && !c10::InferenceMode::is_enabled()) {
      fail(call, call.op.result(int(i)).name,
           " is an inference tensor, which can be written only in inference mode");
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
  BoxedKernel(const Op& op, size_t outs, Handler handler)
      : op_(op), outs_(outs), handler_(handler) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) const {
    const Frame frame(op_, outs_, handle, keys, *stack);
    check_given(frame.call());
    handler_(frame);
  }

 private:
  const Op& op_;
  size_t outs_;
  Handler handler_;
};

using Handlers = std::vector<std::pair<c10::DispatchKey, Handler>>;

std::vector<const Declaration*>& registered() {
  static std::vector<const Declaration*> all;
  return all;
}

void define(torch::Library& library, Op& op, bool with_outs, Handlers handlers) {
  c10::FunctionSchema schema = torch::schema(op.declaration().schema(with_outs).c_str());
  const c10::OperatorName name("fusewise::" + schema.name(), schema.overload_name());
  library.def(std::move(schema), {at::Tag::pt2_compliant_tag});
  if (!with_outs) {
    op.bind(c10::Dispatcher::singleton().findSchema(name).value());
    registered().push_back(&op.declaration());
  }

  // torch.export never decomposes an op that has a device's kernel.
  if (!op.declaration().composite) {
    handlers.emplace_back(c10::DispatchKey::CPU, run);
    handlers.emplace_back(c10::DispatchKey::Meta, run);
#ifdef FUSEWISE_WITH_CUDA
    handlers.emplace_back(c10::DispatchKey::CUDA, run);
#endif
  }
  const size_t outs = with_outs ? op.results() : 0;
  for (const auto& [key, handler] : handlers) {
    auto kernel = std::make_unique<BoxedKernel>(op, outs, handler);
    library.impl(c10::toString(name).c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

void define_out(torch::Library& library, Op& op) {
  using c10::DispatchKey;
  if (!op.declaration().has_out) return;
  define(library, op, true,
         {{DispatchKey::Autograd, refuse_gradients},
          {DispatchKey::ADInplaceOrView, bump_versions},
          {DispatchKey::Functionalize, write_by_copying},
          {DispatchKey::Negative, resolve_negations}});
}

void define_backward(torch::Library& library, Op& op) {
  using c10::DispatchKey;
  define(library, op, false,
         {{DispatchKey::Autograd, differentiate_backward},
          {DispatchKey::Batched, decompose},
          {DispatchKey::FuncTorchBatched, decompose},
          {DispatchKey::CompositeExplicitAutograd, decompose_with_strides}});
  define_out(library, op);
}

Ops& all_ops() {
  // Never destroyed: an autograd graph may outlive the library's statics.
  static Ops& ops = *new Ops;
  return ops;
}

}  // namespace

const std::vector<const Declaration*>& declarations() { return registered(); }

const PublicOp& registered_op(std::string_view name) { return find_op(all_ops(), name); }

TORCH_LIBRARY(fusewise, library) {
  using c10::DispatchKey;
  Ops& ops = all_ops();
  for (const auto add :
       {add_map_ops, add_quant_ops, add_row_ops, add_multi_add_op, add_router_ops, add_expert_ops,
        add_loss_ops, add_group_norm_ops, add_channel_norm_op, add_dropout_op}) {
    add(ops);
  }
  for (const auto& op : ops) {
    Handlers handlers{{DispatchKey::Autograd, differentiate}};
    if (op->declaration().composite) {
      handlers = {{DispatchKey::Autograd, decompose},
                  {DispatchKey::FuncTorchBatched, decompose},
                  {DispatchKey::CompositeImplicitAutograd, decompose}};
    }
    if (op->compiled_as()) handlers.emplace_back(DispatchKey::Functionalize, switch_overload);
    define(library, *op, false, std::move(handlers));
  }
  // torch.ops tries the overloads in this order, and pays for every one that does not match.
  for (const auto& op : ops) {
    define_out(library, *op);
    for (Op* backward : op->backward_ops()) define_backward(library, *backward);
  }
  define_backward(library, no_gradient());
  library.def(
      "_draw_dropout(int[] size, float p, ScalarType dtype, Device device, "
      "Generator? generator=None) -> Tensor",
      torch::dispatch(DispatchKey::CompositeExplicitAutograd, draw_keep),
      {at::Tag::nondeterministic_seeded});
}

}  // namespace fusewise::ops
