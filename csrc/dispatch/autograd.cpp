// The autograd node of every op. It is shaped like ATen's generated ones, because torch.func
// refuses a C++ autograd::Function.
#include "dispatch/autograd.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "dispatch/compat.h"

namespace fusewise::ops {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

template <class Test>
InputMask tensors_where(Args args, Test test) {
  InputMask found = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].isTensor() && args[i].toTensor().defined() && test(args[i].toTensor())) {
      found |= 1U << i;
    }
  }
  return found;
}

// What a call leaves for backward, apart from tensors and sizes. Compiled autograd specialises on
// all of it.
struct SavedCall {
  struct Unsaved {
    int input;
    int64_t rank;
    ScalarType dtype;
  };

  const PublicOp* op;
  Stack args;  // With None for every tensor.
  c10::SmallVector<Unsaved, 4> unsaved;

  // `saved` has a place for each input and result; `sizes` are the unsaved inputs', end to end.
  [[nodiscard]] variable_list gradients(const variable_list& grads, const variable_list& saved,
                                        c10::SymIntArrayRef sizes, InputMask output_mask) const {
    const auto grad = std::find_if(grads.begin(), grads.end(), std::mem_fn(&Tensor::defined));
    if (grad == grads.end() || output_mask == 0) return variable_list(op->inputs());

    Stack restored = args;
    for (int i = 0; i < op->inputs(); ++i) {
      if (saved[i].defined()) restored[i] = saved[i];
    }
    for (const auto& [input, rank, dtype] : unsaved) {
      restored[input] = stand_in(*grad, sizes.slice(0, rank), dtype);
      sizes = sizes.slice(rank);
    }
    const Tensors results(saved.begin() + op->inputs(), saved.end());
    Tensors found =
        op->gradients({*op, restored}, results, Tensors(grads.begin(), grads.end()), output_mask);
    return {std::make_move_iterator(found.begin()), std::make_move_iterator(found.end())};
  }

  static Tensor stand_in(const Tensor& grad, c10::SymIntArrayRef sizes, ScalarType dtype) {
    const auto same = [](const c10::SymInt& a, const c10::SymInt& b) {
      return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
    };
    if (grad.scalar_type() == dtype && std::ranges::equal(grad.sym_sizes(), sizes, same)) {
      return grad;
    }
    return grad.new_empty({}, dtype).expand_symint(sizes);
  }
};

class FusedBackward final : public torch::autograd::Node {
 public:
  FusedBackward(const PublicOp& op, const Call& call, InputMask saves)
      : call_{&op, call.args.vec(), {}}, saved_(op.inputs() + op.results()) {
    torch::autograd::edge_list edges(op.inputs());
    for (int i = 0; i < op.inputs(); ++i) {
      const Tensor* input = call.tensor(i);
      if (!input) continue;
      edges[i] = torch::autograd::impl::gradient_edge(*input);
      call_.args[i] = c10::IValue();
      if (has_bit(saves, i)) {
        saved_[i] = SavedVariable(*input, false);
      } else {
        call_.unsaved.push_back({i, input->dim(), input->scalar_type()});
        sizes_.insert(sizes_.end(), input->sym_sizes().begin(), input->sym_sizes().end());
      }
    }
    set_next_edges(std::move(edges));
  }

  void save_result(int r, const Tensor& result) {
    saved_[op().inputs() + r] = SavedVariable(result, true);
  }

  [[nodiscard]] std::string name() const override {
    return "fusewise::" + op().name() + "_backward";
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (SavedVariable& variable : saved_) variable.reset_data();
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return call_.gradients(grads, unpack(), sizes_, output_mask());
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(op().declaration().schema(false));
    for (const c10::IValue& option : call_.args) {
      option.isScalar() ? args.collect(option.toScalar()) : args.collect(c10::str(option));
    }
    for (const auto& [input, rank, dtype] : call_.unsaved) {
      args.collect(std::vector<int64_t>{input, rank, int64_t(dtype)});
    }
    for (size_t i = 0; i < saved_.size(); ++i) args.collect(saved_[i], int(i) >= op().inputs());
    args.collect(sizes_);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& swap) override {
    using Sizes = std::vector<c10::SymInt>;
    swap.before(saved_);
    swap.before(sizes_);
    compiled::PackedArgs packed;
    packed.pack(unpack());
    packed.pack(sizes_);
    const auto function = [call = call_, output_mask = output_mask()](const variable_list& incoming,
                                                                      const Stack& values) {
      compiled::PackedArgs arguments(values);
      const auto saved = arguments.unpack<variable_list>();
      return call.gradients(incoming, saved, arguments.unpack<Sizes>(), output_mask);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    // As a custom function it gets a new name each time, which a closure needs.
    const std::string bound =
        compiler->bind_function(swap.get_py_compiler(), "FusewiseBackward", function,
                                {compiled::IValuePacker<variable_list>::packed_type(),
                                 compiled::IValuePacker<Sizes>::packed_type()},
                                /*is_custom_function=*/true, /*is_traceable=*/true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    variable_list found = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, packed.vec(),
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    swap.after(saved_);
    swap.after(sizes_);
    return found;
  }

 private:
  [[nodiscard]] const PublicOp& op() const { return *call_.op; }

  [[nodiscard]] InputMask output_mask() const {
    InputMask mask = 0;
    for (int i = 0; i < op().inputs(); ++i) mask |= InputMask(task_should_compute_output(i)) << i;
    return mask;
  }

  variable_list unpack() {
    variable_list tensors;
    tensors.reserve(saved_.size());
    for (const SavedVariable& variable : saved_) {
      tensors.push_back(variable.unpack(int(tensors.size()) < op().inputs() ? nullptr : getptr()));
    }
    return tensors;
  }

  SavedCall call_;
  std::vector<SavedVariable> saved_;
  std::vector<c10::SymInt> sizes_;
};

}  // namespace

InputMask needing_gradients(Args args) {
  const InputMask found = tensors_where(args, [](const Tensor& t) { return t.requires_grad(); });
  return found != 0 && at::GradMode::is_enabled() ? found : 0;
}

InputMask having_tangents(Args args) {
  return tensors_where(args, [](const Tensor& t) { return torch::autograd::isFwGradDefined(t); });
}

Tensors record(const PublicOp& op, const Call& call, InputMask output_mask, bool tangents,
               c10::function_ref<Tensors()> kernel) {
  // Inputs are saved first, so that a checkpoint's recomputation can stop before the kernel.
  const InputMask saves = op.saves(call, output_mask);
  const auto node = compat::make_node<FusedBackward>(op, call, saves);
  const auto fused = [&] {
    Tensors results = kernel();
    for (const Tensor& result : results) {
      torch::autograd::set_history(result.is_floating_point() ? result : Tensor(), node);
    }
    return results;
  };
  // A result is saved with the tangent that it has by then.
  Tensors results = tangents ? op.with_tangents(call, fused) : fused();
  for (int r = 0; r < int(results.size()); ++r) {
    if (has_bit(saves, op.inputs() + r)) node->save_result(r, results[r]);
  }
  compat::fire_creation_hooks(node);
  return results;
}

}  // namespace fusewise::ops
