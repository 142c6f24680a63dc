// Lets the nodes that follow one alias of a tensor add to its gradient in place.
//
// The first of them to run hands its gradient to the engine, which holds it until all have run.
// The others find it here, add to it inside their matrix products, and hand over nothing. So the
// nodes stay separate, and one whose result is not used never runs.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <mutex>

#include "products/common.h"

namespace fusewise::products {

class SharedGradient {
 public:
  // Of the first input of the node that is running, if backward is one in plain eager mode.
  template <class Function>
  static std::optional<SharedGradient> of(const AutogradContext* ctx, const Tensor& grad) {
    if (at::GradMode::is_enabled() || grad.key_set().has_any(at::kTensorSubclassLike)) return {};
    const auto running = torch::autograd::get_current_node();
    const auto* node = dynamic_cast<const torch::autograd::CppNode<Function>*>(running.get());
    if (node == nullptr || &node->ctx_ != ctx) return {};
    return SharedGradient(
        {torch::autograd::get_current_graph_task_id(), node->next_edge(0).function.get()});
  }

  // Undefined if this node is the first.
  [[nodiscard]] Tensor find() const {
    const std::scoped_lock lock(mutex_);
    const auto found = begun_.find(key_);
    return found == begun_.end() ? Tensor() : Tensor(found->second.lock());
  }

  void begin(const Tensor& gradient) const {
    const std::scoped_lock lock(mutex_);
    std::erase_if(begun_, [](const auto& entry) { return entry.second.expired(); });
    begun_.insert_or_assign(key_, Weak(gradient.getIntrusivePtr()));
  }

 private:
  using Key = std::pair<int, const void*>;  // The backward pass, and the alias's node.
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  explicit SharedGradient(Key key) : key_(std::move(key)) {}

  Key key_;
  static inline std::mutex mutex_;
  static inline std::map<Key, Weak> begun_;
};

}  // namespace fusewise::products
