// The private ops of gated_experts, which move rows to their experts and back. A pair is a token
// with one of its experts, and is numbered by its position in `indices`.
#include "call/checks.h"
#include "tensor/device_context.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

constexpr OperandInfo index_matrix(const char* name) {
  return {name, Role::Data, Kind::Tensor, Dtypes::Int64};
}

const Tensor& checked_matrix(const Call& call, int position) {
  const Tensor& matrix = *call.tensor(position);
  if (matrix.dim() == 2) return matrix;
  fail(call, call.op.name_of(position), " has shape ", matrix.sym_sizes(),
       ", but must have 2 dimensions");
}

// Its results are the members of ExpertSortPlan.
class SortByExpert final : public PublicOp {
 public:
  SortByExpert()
      : PublicOp({.name = "_sort_by_expert",
                  .inputs = {index_matrix("indices")},
                  .options = "int experts",
                  .results = {index_matrix("ends"), index_matrix("places"), index_matrix("pairs"),
                              index_matrix("tokens")},
                  .reduction = kAlongRows,
                  .differentiable = false}) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    check_dtypes(call);
    const Tensor& indices = checked_matrix(call, 0);
    const int64_t experts = call.args[1].toInt();
    const c10::SymInt count = indices.sym_numel();
    if (experts < 0 || experts >= INT32_MAX ||
        TORCH_STATICALLY_KNOWN_TRUE(count.sym_gt(INT32_MAX))) {
      fail(call, "there are ", experts, " experts and ", count,
           " indices, but both must be from 0 to 2^31 - 1");
    }
    Tensors made{context.empty({c10::SymInt(experts)}, at::kInt),
                 context.empty(indices.sym_sizes(), at::kLong), context.empty({count}, at::kLong),
                 context.empty({count}, at::kLong)};
    if (!context.computes()) return made;
    const Tensor dense = indices.contiguous();
    context.engine().sort_by_expert(
        {dense.const_data_ptr<int64_t>(), dense.numel(), dense.size(1), experts,
         made[0].mutable_data_ptr<int32_t>(), made[1].mutable_data_ptr<int64_t>(),
         made[2].mutable_data_ptr<int64_t>(), made[3].mutable_data_ptr<int64_t>()},
        context.stream());
    return made;
  }
};

// multi_add of rows[places], without gathering them. A place that is no row adds nothing.
class GatherAdd final : public PublicOp {
 public:
  GatherAdd()
      : PublicOp({.name = "_gather_add",
                  .inputs = {{"rows", Role::Data},
                             index_matrix("places"),
                             {"weights", Role::Data, Kind::Optional}},
                  .options = "",
                  .results = {kOut},
                  .reduction = kAlongRows,
                  .differentiable = false}) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    check_dtypes(call);
    const Tensor& rows = checked_matrix(call, 0);
    const Tensor& places = checked_matrix(call, 1);
    const Tensor* weights = call.tensor(2);
    check_roles(call, places.sym_sizes(), 1U << 2);
    if (!holds(places.sym_size(1).sym_le(kMostTerms))) {
      fail(call, "places has ", places.sym_size(1), " columns, but must have at most ", kMostTerms);
    }
    const Tensor sum = context.empty({places.sym_size(0), rows.sym_size(1)}, rows.scalar_type());
    if (!context.computes()) return {sum};
    if (rows.numel() == 0 || places.numel() == 0) return {sum.zero_()};

    WeightedSumPlan plan;
    plan.terms = places.size(1);
    plan.indexed_rows = rows.size(0);
    PlanBuilder builder(plan, sum.sizes(), row_major(2), /*rows=*/true);
    const View inputs[] = {View::of(rows, 2),
                           weights ? View::of(*weights, 2) : View::constant(1, 2),
                           View::of(places, 2)};
    for (int n = 0; n < 3; ++n) {
      View view = inputs[n];
      plan.term_stride[n] = std::exchange(view.strides[n == 0 ? 0 : 1], 0);
      builder.place(slot::kInput + n, view);
    }
    builder.place(slot::kOutput, View::of(sum, 2));
    builder.coalesce_dimensions();
    context.engine().weighted_sum(plan, context.stream());
    return {sum};
  }
};

}  // namespace

void add_expert_ops(Ops& ops) {
  ops.push_back(std::make_unique<SortByExpert>());
  ops.push_back(std::make_unique<GatherAdd>());
}

}  // namespace fusewise::ops
