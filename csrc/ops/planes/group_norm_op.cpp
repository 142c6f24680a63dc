// group_norm. Its overload `statistics` also gives what backward needs of each channel.
#include "ops/planes/image.h"

#include <ATen/ops/stack.h>

#include "dispatch/backward_op.h"
#include "tensor/partial_sums.h"

namespace fusewise::ops {
namespace {

// In the order of GroupPlan::Parameter.
constexpr OperandInfo kGroupParameters[] = {kChannelWeight,
                                            kChannelBias,
                                            {"addend", Role::BroadcastTo, Kind::Optional},
                                            {"scale", Role::BroadcastTo, Kind::Optional},
                                            {"shift", Role::BroadcastTo, Kind::Optional}};
constexpr OperandInfo kGroupStatistics{"statistics", Role::PerRow};

std::vector<OperandInfo> group_inputs(std::vector<OperandInfo> inputs = {operands::kX}) {
  inputs.insert(inputs.end(), std::begin(kGroupParameters), std::end(kGroupParameters));
  return inputs;
}

std::string group_options(const char* groups = "int num_groups, ") {
  return c10::str("*, ", groups, "float eps=1e-05, ", kImageOptions);
}

class GroupCall : public ImageCall {
 public:
  explicit GroupCall(const Call& call)
      : ImageCall(call), groups(call.args[call.op.position_of("num_groups")].toInt()) {
    if (groups < 1 || !holds((shape[1] % groups).sym_eq(0))) {
      fail(call, "num_groups is ", groups, ", but must be positive and divide x's ", shape[1],
           " channels");
    }
    for (const OperandInfo& info : kGroupParameters) parameters.push_back(table_of(info));
  }

  [[nodiscard]] Shape statistics_shape() const {
    return {shape[0], int(GroupPlan::kStatistics), shape[1]};
  }

  [[nodiscard]] GroupPlan plan(const PlaneCall& planes, const Tensor& statistics) const {
    GroupPlan plan{.precision = planes.precision(),
                   .samples = x.size(0),
                   .channels = x.size(1),
                   .groups = groups,
                   .positions = shape[2].expect_int(),
                   .eps = options.eps,
                   .statistics = View::of(statistics, 3).operand.data};
    for (int p = 0; p < GroupPlan::kParameters; ++p) {
      const View view = parameters[p].defined() ? View::of(parameters[p], 3)
                                                : View::constant(kGroupParameters[p].absent, 3);
      plan.parameter[p] = {view.operand, view.strides[0], view.strides[1]};
    }
    return plan;
  }

  // Those of math::GroupNorm.
  [[nodiscard]] static PlaneInputs inputs_of(const Tensor& plane, const Tensor& statistics) {
    const Tensor columns = statistics.unsqueeze(-1);
    const auto row = [&](int which) { return columns.select(1, which); };
    return {plane, row(GroupPlan::kCentre), row(GroupPlan::kFactor), row(GroupPlan::kOffset)};
  }

  int64_t groups;
  Tensors parameters;  // Each is [samples or 1, channels, 1].

 private:
  [[nodiscard]] Tensor table_of(const OperandInfo& info) const {
    const Tensor given = input(info.name);
    if (!given.defined() || info.role == Role::PerColumn) return column_of(given);
    const int64_t channel = given.dim() - (x.dim() - 1);
    if (channel < 0 || !holds(given.sym_size(channel).sym_eq(shape[1])) ||
        !holds(c10::multiply_integers(given.sym_sizes().slice(channel + 1)).sym_eq(1))) {
      Shape wanted(x.dim() - 1, 1);
      wanted[0] = shape[1];
      fail(call, info.name, " has shape ", given.sym_sizes(), ", but must end in ",
           c10::SymIntArrayRef(wanted), ", one value for each channel of x");
    }
    return given.reshape_symint({channel == 0 ? 1 : given.sym_size(0), shape[1], 1});
  }
};

// The same on whole tensors. The statistics are found again, so that they have derivatives.
class TensorGroupNorm {
 public:
  explicit TensorGroupNorm(const GroupCall& group) : group_(group) {
    for (int p = 0; p < GroupPlan::kParameters; ++p) {
      const Tensor& given = group.parameters[p];
      parameters_.push_back(given.defined()
                                ? given.to(group.wide())
                                : group.x.new_full({}, kGroupParameters[p].absent, group.wide()));
    }
    plane_ = group.plane_of(group.x).to(group.wide());
    centre_ =
        group_mean(plane_ + parameters_[GroupPlan::kAddend]) - parameters_[GroupPlan::kAddend];
    r_ = (group_mean((plane_ - centre_).square()) + group.options.eps).rsqrt();
    factor_ = r_ * parameters_[GroupPlan::kWeight] * modulation();
    offset_ = parameters_[GroupPlan::kBias] * modulation() + parameters_[GroupPlan::kShift];
  }

  [[nodiscard]] Tensors forward() const {
    const Tensor y =
        apply_to_tensors<math::GroupNorm>({plane_, centre_, factor_, offset_}, group_.options)[0];
    const Tensor rows = at::stack({centre_, factor_, offset_.expand_as(r_), r_, r_ * 0}, 1);
    return {y.reshape_as(group_.x).to(group_.dtype()), rows.squeeze(-1).detach()};
  }

  // That of x as a plane, and then those of the parameters, which are not yet added up.
  [[nodiscard]] Tensors backward(const Tensor& grad) const {
    const Tensors terms = apply_to_tensors<math::GroupNormSums>(
        {plane_, centre_, factor_, offset_, group_.plane_of(grad).to(group_.wide())},
        group_.options);
    const Tensor &of_argument = terms[0], projection = terms[1] * r_;
    const Tensor of_x = of_argument * factor_ - group_mean(of_argument * factor_) -
                        terms[2] * r_ * group_mean(projection * factor_);
    return {
        of_x,
        projection * modulation(),
        of_argument * modulation(),
        of_x,
        projection * parameters_[GroupPlan::kWeight] + of_argument * parameters_[GroupPlan::kBias],
        of_argument};
  }

 private:
  [[nodiscard]] Tensor modulation() const { return parameters_[GroupPlan::kScale] + 1; }

  // For each channel, as [samples, channels, 1].
  [[nodiscard]] Tensor group_mean(const Tensor& plane) const {
    const Shape& shape = group_.shape;
    const Shape grouped{shape[0], group_.groups, shape[1] / group_.groups};
    const Tensor means = plane.mean(2).reshape_symint(grouped).mean(2, /*keepdim=*/true);
    return means.expand_symint(grouped).reshape_symint({shape[0], shape[1], 1});
  }

  const GroupCall& group_;
  Tensors parameters_;
  Tensor plane_, centre_, r_, factor_, offset_;
};

class GroupNormBackward final : public Op {
 public:
  explicit GroupNormBackward(const Op& forward) : Op(declare(forward.declaration())) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const GroupCall group(call);
    const Tensor& grad = any_gradient(call);
    check_shape(call, kGroupStatistics.name, group.input("statistics"), group.statistics_shape());
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      const Tensor* input = wanted_input(call, r);
      if (!input) continue;
      gradients[r] = r == 0 ? group.empty_image(context)
                            : context.empty(input->sym_sizes(), input->scalar_type());
      if (context.computes() && !group.has_work(context)) gradients[r].zero_();
    }
    if (!group.has_work(context)) return gradients;

    const PlaneCall planes(context, concrete(group.shape), plane_precision(call, {group.x, grad}),
                           group.options);
    const Tensor statistics = group.input("statistics").to(planes.wide()).contiguous();
    PlaneInputs inputs = GroupCall::inputs_of(group.plane_of(group.x), statistics);
    inputs.push_back(group.plane_of(grad));
    const Tensor sums = planes.sums(PlaneFormula::GroupNormSums, inputs, 2, 3);
    const Tensor line = context.empty({2, group.shape[0], group.shape[1], 1}, planes.wide());

    GroupPlan plan = group.plan(planes, statistics);
    plan.direction = Direction::Backward;
    plan.sums = View::of(sums, 3).operand.data;
    plan.line = View::of(line, 4).operand.data;
    PartialSumBuffers of_affine(context, plan.precision), of_others(context, plan.precision);
    for (int p = 0; p < GroupPlan::kParameters; ++p) {
      const Tensor& gradient = gradients[1 + p];
      if (!gradient.defined()) continue;
      PartialSumBuffers& buffers = p < GroupPlan::kAddend ? of_affine : of_others;
      plan.gradient[p] =
          buffers.add(gradient, plan.samples * plan.channels / gradient.numel()).data;
    }
    context.engine().groups(plan, context.stream());
    if (gradients[0].defined()) {
      inputs.append({line[0], line[1]});
      planes.store(PlaneFormula::GroupNormBackward, inputs, group.plane_of(gradients[0]));
    }
    of_affine.reduce();
    of_others.reduce();
    return gradients;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const GroupCall group(call);
    const Tensors terms = TensorGroupNorm(group).backward(any_gradient(call));
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      const Tensor* input = wanted_input(call, r);
      if (!input) continue;
      const Tensor total =
          r == 0 ? terms[0] : terms[r].sum_to_size_symint(group.parameters[r - 1].sym_sizes());
      gradients[r] = total.reshape_as(*input).to(input->scalar_type());
    }
    return gradients;
  }

 private:
  static Declaration declare(const Declaration& forward) {
    std::vector<OperandInfo> inputs = forward.inputs;
    inputs.insert(inputs.end(), {kGroupStatistics, gradient_of(0)});
    Declaration backward = backward_declaration(forward, inputs, group_options(), forward.inputs);
    backward.overload = "";
    return backward;
  }
};

class GroupNormWithStatistics final : public PublicOp {
 public:
  GroupNormWithStatistics()
      : PublicOp({.name = "group_norm",
                  .inputs = group_inputs(),
                  .options = group_options() + kImageResultOptions,
                  .results = {kOut, kGroupStatistics},
                  .reduction = kWithinSamples,
                  .overload = "statistics"}),
        backward_(*this) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const GroupCall group(call);
    Tensors made{group.empty_image(context), context.empty(group.statistics_shape(), group.wide())};
    if (context.computes() && !group.has_work(context)) made[1].zero_();
    if (!group.has_work(context)) return made;

    const PlaneCall planes(context, concrete(group.shape),
                           plane_precision(call, {group.x, made[0]}), group.options);
    const Tensor plane = group.plane_of(group.x);
    const auto [partials, length] = planes.sliced_sums(PlaneFormula::GroupMoments, {plane}, 2, 3);
    GroupPlan plan = group.plan(planes, made[1]);
    plan.sums = View::of(partials, 4).operand.data;
    plan.slices = partials.size(0);
    plan.slice_length = length;
    context.engine().groups(plan, context.stream());
    planes.store(PlaneFormula::GroupNorm, GroupCall::inputs_of(plane, made[1]),
                 group.plane_of(made[0]));
    return made;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const GroupCall group(call);
    return TensorGroupNorm(group).forward();
  }

  // Every input, and the statistics.
  [[nodiscard]] InputMask saves(const Call&, InputMask) const override {
    return ((1U << inputs()) - 1) | 2U << inputs();
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    if (!grads[0].defined()) return Tensors(inputs());
    Stack others(call.args.begin(), call.args.begin() + position_of("channels_last"));
    others.insert(others.begin() + inputs(), results[1].detach());
    return only_wanted(backward_.dispatch(backward_arguments({grads[0]}, others, output_mask)),
                       output_mask);
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  GroupNormBackward backward_;
};

class GroupNorm final : public PublicOp {
 public:
  explicit GroupNorm(const Op& with_statistics)
      : PublicOp(
            {.name = "group_norm",
             .inputs = group_inputs({operands::kX, {"num_groups", Role::PerTensor, Kind::Integer}}),
             .options = group_options("") + kImageResultOptions,
             .results = {kOut},
             .reduction = kWithinSamples,
             .composite = true}),
        with_statistics_(with_statistics) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext&) const override {
    return decompose(call);
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    Stack stack = call.args.vec();
    std::rotate(stack.begin() + 1, stack.begin() + 2, stack.begin() + inputs());
    return {with_statistics_.dispatch(std::move(stack))[0]};
  }

 private:
  const Op& with_statistics_;
};

}  // namespace

void add_group_norm_ops(Ops& ops) {
  auto with_statistics = std::make_unique<GroupNormWithStatistics>();
  ops.push_back(std::make_unique<GroupNorm>(*with_statistics));
  ops.push_back(std::move(with_statistics));
}

}  // namespace fusewise::ops
