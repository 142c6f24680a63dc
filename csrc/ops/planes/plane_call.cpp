#include "ops/planes/plane_call.h"

namespace fusewise::ops {
namespace {

// A plan counts its dimensions from the innermost.
void place_plane(PlanePlan& plan, int slot, const View& view) {
  plan.operand[slot] = view.operand;
  for (int d = 0; d < 3; ++d) plan.dim[2 - d].stride[slot] = view.strides[d];
}

}  // namespace

PlaneCall::PlaneCall(const DeviceContext& context, c10::IntArrayRef shape, Precision precision,
                     const PlaneOptions<double>& options)
    : context_(context) {
  plan_.precision = precision;
  plan_.plane_options = options;
  plan_.rank = 3;
  for (int d = 0; d < 3; ++d) plan_.dim[2 - d] = {shape[d], {}};
}

PlanePlan PlaneCall::plan_for(PlaneFormula formula, const PlaneInputs& inputs) const {
  PlanePlan plan = plan_;
  plan.plane_formula = formula;
  for (int n = 0; n < int(inputs.size()); ++n) {
    const auto& [tensor, absent] = inputs[n];
    place_plane(plan, n, tensor.defined() ? View::of(tensor, 3) : View::constant(absent, 3));
  }
  return plan;
}

void PlaneCall::store(PlaneFormula formula, const PlaneInputs& inputs, const Tensor& result) const {
  PlanePlan plan = plan_for(formula, inputs);
  place_plane(plan, slot::kPlaneOutput, View::to_write(result, 3));
  context_.engine().planes(plan, context_.stream());
}

SlicedSums PlaneCall::sliced_sums(PlaneFormula formula, const PlaneInputs& inputs, int64_t dim,
                                  int64_t count) const {
  PlanePlan plan = plan_for(formula, inputs);
  plan.sum_dim = int(2 - dim);
  plan.slice_length = context_.engine().plane_slice(plan);
  const int64_t slices = ceil_div(plan.dim[plan.sum_dim].size, plan.slice_length);
  const int64_t samples = plan.dim[2].size, kept = plan.dim[1 - plan.sum_dim].size;
  const Tensor partials =
      context_.empty(c10::fromIntArrayRefUnchecked({slices, count, samples, kept}), wide());
  View view = View::of(partials, 4);
  const auto [of_slice, of_sum, of_sample, of_kept] =
      std::tuple(view.strides[0], view.strides[1], view.strides[2], view.strides[3]);
  view.strides = {of_sample, of_kept, of_kept};
  view.strides[dim] = of_slice;
  for (int s = 0; s < count; ++s, view.operand.data += of_sum) {
    place_plane(plan, slot::kSum + s, view);
  }
  context_.engine().planes(plan, context_.stream());
  return {partials, plan.slice_length};
}

Tensor PlaneCall::sums(PlaneFormula formula, const PlaneInputs& inputs, int64_t dim,
                       int64_t count) const {
  const Tensor partials = sliced_sums(formula, inputs, dim, count).partials;
  if (partials.size(0) == 1) return partials[0];
  Tensor total = context_.empty(partials.sym_sizes().slice(1), wide());
  const PartialSums all{View::of(partials, 4).operand.data, partials.size(0), total.numel(),
                        View::of(total, 3).operand};
  context_.engine().reduce_partials({&all, 1}, precision(), context_.stream());
  return total;
}

Precision plane_precision(const Call& call, c10::ArrayRef<Tensor> data) {
  if (compute_dtype(call.inputs()) == at::kDouble || compute_dtype(data) == at::kDouble) {
    return Precision::Double;
  }
  const auto is_like_first = [&](const Tensor& t) { return t.dtype() == data[0].dtype(); };
  const bool is_short = data[0].element_size() == 2 && std::ranges::all_of(data, is_like_first);
  return is_short ? Precision::Short : Precision::Full;
}

PlaneOptions<double> act_options(const Call& call) {
  const Keywords keywords(call.op, activation_settings(int(ActivationRow::identity)), "beta");
  const Settings settings = keywords.read(call, Family::Unary, /*packed=*/false);
  return {.act = kFirstActLike[settings.row], .parameter = settings.options.parameter};
}

}  // namespace fusewise::ops
