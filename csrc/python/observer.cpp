#include "python/observer.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <atomic>

namespace fusewise::python {
namespace {

// No tensor has it, and it comes before autograd.
constexpr c10::DispatchKey kObserved = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Not for each thread, since autograd's threads inherit the key.
std::atomic<Observer*> running_observer = nullptr;

// Attention and dropout count as random ops even where they drop nothing.
bool is_random(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const bool is_dropout = op.schema().name().find("dropout") != std::string::npos;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = op.schema().arguments()[i].name();
    const bool is_rate = name == "dropout_p" || (is_dropout && name == "p");
    if (is_rate && arguments[i].isDouble() && arguments[i].toDouble() == 0) return false;
    if (name == "train" && arguments[i].isBool() && !arguments[i].toBool()) return false;
  }
  return true;
}

// The schemas of the batch norms do not say that they write their statistics.
bool may_write(const c10::Argument& parameter) {
  return (parameter.alias_info() && parameter.alias_info()->isWrite()) ||
         parameter.name().starts_with("running_");
}

}  // namespace

void Observer::start(pybind11::object host) {
  // Only now, so that no other program pays for it.
  [[maybe_unused]] static const auto& kLibrary =
      (new torch::Library(torch::Library::IMPL, "_", kObserved, __FILE__, __LINE__))
          ->fallback(torch::CppFunction::makeFromBoxedFunction<&Observer::fallback>());
  Observer* none = nullptr;
  TORCH_CHECK(running_observer.compare_exchange_strong(none, this), "another capture is running");
  host_ = std::move(host);
  c10::impl::tls_set_dispatch_key_included(kObserved, true);
}

void Observer::stop() {
  c10::impl::tls_set_dispatch_key_included(kObserved, false);
  host_ = {};
  running_observer = nullptr;
}

void Observer::refuse(const std::string& reason) {
  if (!refusal_) refusal_ = reason;
  TORCH_CHECK(false, "fusewise cannot record this call: ", reason);
}

bool Observer::is_on_device(const c10::IValue& value) const {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().device() == device_;
}

void Observer::note(const c10::IValue& value, c10::function_ref<void(Use&)> body) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) note(item, body);
  }
  if (!value.isTensor() || !value.toTensor().has_storage()) return;
  if (!is_on_device(value)) {
    const c10::Device other = value.toTensor().device();
    if (other.is_cpu() || other.is_meta()) return;
    refuse("it uses several devices");
  }
  const c10::Storage& storage = value.toTensor().storage();
  const Use first{storage.getWeakStorageImpl(), uses_.size()};
  body(uses_.try_emplace(storage.unsafeGetStorageImpl(), first).first->second);
}

void Observer::check(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  for (size_t i = 0; i < arguments.size(); ++i) {
    note(arguments[i], [&](Use& use) { use.is_written |= may_write(op.schema().arguments()[i]); });
  }
  if (name.find("c10d") != std::string::npos) refuse("it communicates with other processes");
  const bool is_read =
      name == "aten::copy_" && !is_on_device(arguments[0]) && is_on_device(arguments[1]);
  const bool sets_size =
      (name == "aten::nonzero" || name == "aten::equal") && is_on_device(arguments[0]);
  if (is_read || sets_size) refuse("the host reads one of its tensors");
  if (!is_random(op, arguments)) return;
  draws_ = true;
  if (!may_draw_) refuse("it draws random numbers");
}

pybind11::object Observer::ask_host(const char* method, const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard unobserved(kObserved);
  return host_.attr(method)(tensor);
}

void Observer::fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kObserved);
  // A checkpoint may bring the key back after its capture has ended.
  Observer* const self = running_observer;
  if (self == nullptr) return op.redispatchBoxed(keys, stack);

  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  self->check(op, arguments);
  if (schema.name() == "aten::_local_scalar_dense" && self->is_on_device(arguments[0])) {
    const at::Tensor read = torch::jit::pop(*stack).toTensor();
    if (read.scalar_type() != at::kBool) self->refuse("the host reads one of its tensors");
    const pybind11::gil_scoped_acquire gil;
    stack->emplace_back(at::Scalar(self->ask_host("condition", read).cast<bool>()));
    return;
  }
  if (schema.name() == "aten::copy_" && self->is_on_device(arguments[0]) &&
      !self->is_on_device(arguments[1]) && arguments[1].toTensor().numel() > 0) {
    const pybind11::gil_scoped_acquire gil;
    c10::IValue& source = torch::jit::peek(*stack, 1, count);
    source = self->ask_host("constant", source.toTensor()).cast<at::Tensor>();
    return op.callBoxed(stack);
  }
  // A kernel may make its result past the dispatcher, and hand it to another op.
  const size_t known = self->uses_.size();
  op.redispatchBoxed(keys, stack);
  for (const c10::IValue& result : torch::jit::last(*stack, schema.returns().size())) {
    self->note(result, [&](Use& use) { use.is_made |= use.number >= known; });
  }
}

std::vector<std::pair<at::Tensor, bool>> Observer::outside() const {
  std::vector<std::pair<at::Tensor, bool>> found;
  for (const auto& [address, use] : uses_) {
    if (auto storage = use.storage.lock(); storage && !use.is_made && storage->nbytes() > 0) {
      const at::Tensor bytes = at::empty({0}, at::device(device_).dtype(at::kByte));
      found.emplace_back(bytes.set_(c10::Storage(std::move(storage))), use.is_written);
    }
  }
  return found;
}

bool Observer::has_made(const at::Tensor& tensor) const {
  const auto found = uses_.find(tensor.storage().unsafeGetStorageImpl());
  return found != uses_.end() && found->second.is_made;
}

}  // namespace fusewise::python
