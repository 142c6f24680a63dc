#include "tensor/copy.h"

#include "call/checks.h"
#include "math/elementwise/table.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {

void copy_across(const DeviceContext& context, const Tensor& to, const Tensor& from) {
  if (!is_float(to.scalar_type())) return void(to.copy_(from));
  const int64_t rank = to.dim();
  Plan plan;
  plan.formula = {Family::Arithmetic, int(ArithmeticRow::mul)};
  PlanBuilder builder(plan, to.sizes(), order_of(to));
  builder.place(slot::kInput, View::of(from, rank));
  builder.place(slot::kInput + 1, View::constant(1, rank));
  builder.place(slot::kOutput, View::to_write(to, rank));
  builder.coalesce_dimensions();
  context.engine().map(plan, context.stream());
}

}  // namespace fusewise::ops
