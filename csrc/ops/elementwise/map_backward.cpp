// The fused backward of the elementwise ops.
#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "ops/elementwise/map_op.h"
#include "tensor/broadcast_sums.h"

namespace fusewise::ops {
namespace {

// Fills the wanted gradients, with one kernel unless some are summed over different dimensions.
class GradientPasses {
 public:
  GradientPasses(const MapCall& map, Args grads, const Order& order, const Tensors& gradients)
      : map_(map), grads_(grads), order_(order), gradients_(gradients) {}

  void run(const DeviceContext& context, InputMask left) const {
    while (left != 0) {
      InputMask taken = 0;
      std::optional<c10::DimVector> kept;
      for (int i = 0; i < int(gradients_.size()); ++i) {
        if (!has_bit(left, i)) continue;
        if (is_summed(i) && !kept) kept = kept_dims(i);
        if (!is_summed(i) || kept_dims(i) == *kept) taken |= 1U << i;
      }
      run_pass(context, taken);
      left &= ~taken;
    }
  }

 private:
  [[nodiscard]] bool is_summed(int i) const {
    return i == map_.bias || gradients_[i].numel() < c10::multiply_integers(concrete(map_.shape));
  }

  [[nodiscard]] c10::DimVector kept_dims(int i) const {
    c10::DimVector moves = map_.view(gradients_[i], i == map_.bias, 0).strides;
    for (int64_t& stride : moves) stride = stride != 0 ? 1 : 0;
    return moves;
  }

  void run_pass(const DeviceContext& context, InputMask output_mask) const {
    Plan plan;
    plan.formula = map_.formula;
    plan.direction = Direction::Backward;
    plan.options = map_.settings.options;
    PlanBuilder builder(plan, concrete(map_.shape), order_);
    const FormulaFacts facts = FormulaFacts::of(map_.formula);
    map_.place_inputs(context, builder, facts.read_for(map_.fed_by(output_mask)));
    for (int g = 0; g < int(grads_.size()); ++g) {
      if (grads_[g].isNone() || facts.gradient_is_zero) continue;
      builder.place(slot::kInput + map_.arity() + g, View::of(grads_[g].toTensor(), map_.rank()));
    }

    c10::SmallVector<BroadcastSum, kMostSums> sums;
    for (int i = 0; i < int(gradients_.size()); ++i) {
      if (!has_bit(output_mask, i)) continue;
      const int first = is_summed(i) ? slot::kSum : slot::kOutput;
      const unsigned fed = map_.fed_by(1U << i);
      for (int n = 0; n < map_.arity(); ++n) {
        if (has_bit(fed, n)) builder.place(first + n, map_.view(gradients_[i], i == map_.bias, n));
      }
      if (first == slot::kSum) sums.push_back({gradients_[i], fed << slot::kSum});
    }
    builder.coalesce_dimensions();
    shorten_precision(plan);
    if (sums.empty()) return context.engine().map(plan, context.stream());
    // ATen would add up stored terms, and an addend's are the incoming gradient itself.
    const bool is_addend = std::has_single_bit(output_mask) && (output_mask & facts.passes) != 0;
    if (!is_addend || context.engine().sums_in_kernel(plan))
      return map_with_sums(context, plan, sums);
    const Tensor &grad = grads_[0].toTensor(), &sum = sums[0].tensor;
    sum.copy_(grad.to(compute_dtype({grad, sum})).sum_to_size(sum.sizes()));
  }

  const MapCall& map_;
  Args grads_;
  const Order& order_;
  const Tensors& gradients_;
};

Declaration map_backward_declaration(const Declaration& forward) {
  std::vector<OperandInfo> inputs = forward.inputs;
  for (int r = 0; r < int(forward.results.size()); ++r) inputs.push_back(gradient_of(r));
  return backward_declaration(forward, std::move(inputs), forward.options, forward.inputs);
}

class MapBackward final : public Op {
 public:
  explicit MapBackward(const MapOp& forward)
      : Op(map_backward_declaration(forward.declaration())), forward_(forward) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Call original = forward_call(call);
    const MapCall map = forward_.parse(original);
    check_dtypes(call);
    check_roles(call, map.shape, (1U << forward_.results()) - 1);
    const Order order = data_order(original, map.rank(), &any_gradient(call));

    const bool has_elements = context.computes() && c10::multiply_integers(concrete(map.shape)) > 0;
    Tensors gradients(results());
    InputMask made = 0;
    for (int i = 0; i < results(); ++i) {
      const Tensor* input = original.tensor(i);
      if (!input || !has_bit(output_mask_of(call), i)) continue;
      gradients[i] = context.empty_gradient(*input, order);
      made |= 1U << i;
      if (context.computes() && !has_elements) gradients[i].zero_();
    }
    if (has_elements)
      GradientPasses(map, incoming_gradients(call), order, gradients).run(context, made);
    return gradients;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Call original = forward_call(call);
    return decompose_gradients(forward_.parse(original), call);
  }

 private:
  [[nodiscard]] Call forward_call(const Call& call) const {
    return {forward_, call.args.slice(forward_.results(), arguments() - forward_.results() - 1)};
  }

  const MapOp& forward_;
};

}  // namespace

std::unique_ptr<Op> make_map_backward(const MapOp& forward) {
  return std::make_unique<MapBackward>(forward);
}

}  // namespace fusewise::ops
