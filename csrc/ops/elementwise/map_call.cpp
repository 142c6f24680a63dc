#include "ops/elementwise/map_call.h"

#include "call/checks.h"

namespace fusewise::ops {

unsigned MapCall::fed_by(InputMask arguments) const {
  const bool with_bias = bias >= 0 && has_bit(arguments, bias);
  unsigned inputs = 0;
  for (int n = 0; n < arity(); ++n) {
    inputs |= unsigned(with_bias || has_bit(arguments, argument(n))) << n;
  }
  return inputs;
}

View MapCall::view(const Tensor& tensor, bool as_bias, int n) const {
  View whole = as_bias ? View::along(tensor, dim, rank()) : View::of(tensor, rank());
  if (!packed) return whole;
  return whole.half(source(n), dim, concrete(shape)[dim], settings.interleaved);
}

void MapCall::place_inputs(const DeviceContext& context, PlanBuilder& builder, unsigned read,
                           Substitute in_its_place) const {
  const auto place = [&](int first, const Tensor* tensor, int n) {
    if (in_its_place) tensor = in_its_place(tensor);
    builder.place(first + n, view(*tensor, first == slot::kBias, n));
  };
  // A host scalar is a constant like a Python number, unless there is no other tensor to read.
  bool only_host_scalars = context.is_cpu();
  for (int i = 0; i < operands; ++i) {
    only_host_scalars &= !call.tensor(i) || is_host_scalar(*call.tensor(i));
  }

  for (int n = 0; n < arity(); ++n) {
    if (!has_bit(read, n)) continue;
    const Tensor* input = call.tensor(argument(n));
    if (!input || (is_host_scalar(*input) && !only_host_scalars)) {
      const at::Scalar value = input ? input->item() : call.args[argument(n)].toScalar();
      builder.place(slot::kInput + n, View::constant(value.toDouble(), rank()));
      continue;
    }
    place(slot::kInput, input, n);
    if (bias >= 0) place(slot::kBias, call.tensor(bias), n);
  }
}

void shorten_precision(Plan& plan) {
  unsigned dtypes = 0;
  for (int s = 0; s < slot::kSum; ++s) {
    const bool is_bias = s >= slot::kBias && s < slot::kOutput;
    if (plan.has(s) && !is_bias) dtypes |= 1U << int(plan.operand[s].dtype);
  }
  const bool one_16_bit =
      dtypes == 1U << int(DType::BFloat16) || dtypes == 1U << int(DType::Float16);
  if (one_16_bit && plan.precision == Precision::Full && !plan.options.rounds_steps) {
    plan.precision = Precision::Short;
  }
}

MapParser::MapParser(const Op& op, Settings preset, std::string_view parameter)
    : keywords_(op, preset, parameter),
      per_column_(op.first_input(Role::PerColumn)),
      dim_(op.position_of("dim")) {}

MapCall MapParser::parse(const Call& call, Family family) const {
  check_dtypes(call);
  const bool packed = family == Family::Gated && !call.tensor(1);
  const Settings settings = keywords_.read(call, family, packed);
  const bool arithmetic = family == Family::Arithmetic;
  const int operands = arithmetic ? call.op.inputs() : (family == Family::Unary || packed ? 1 : 2);
  const int bias = !arithmetic && call.tensor(per_column_) ? per_column_ : -1;
  MapCall map{call, {family, settings.row}, settings, operands, bias, packed};

  for (int i = 0; i < operands; ++i) {
    if (!call.args[i].isComplexDouble()) continue;
    fail(call, call.op.name_of(i), " is ", call.args[i], ", but must be a real number");
  }
  if (operands > 1 && bias >= 0) fail(call, "bias is given with up, but is only for a packed x");
  map.shape = broadcast_shape(call);
  locate_dim(map);
  return map;
}

void MapParser::locate_dim(MapCall& map) const {
  const Call& call = map.call;
  const auto dim = call.option<int64_t>(dim_, -1);
  const bool has_vector = call.tensor(per_column_) != nullptr;
  if (!map.packed && !has_vector) {
    if (dim != -1) fail(call, "dim is ", dim, ", but has no effect with up; it is for a packed x");
    return;
  }
  check_rank(call, 0, 1);
  if (dim < -map.rank() || dim >= map.rank()) {
    fail<c10::IndexError>(call, "dim is ", dim, ", but must be in [", -map.rank(), ", ",
                          map.rank() - 1, "] for x of shape ", c10::SymIntArrayRef(map.shape));
  }
  map.dim = dim < 0 ? dim + map.rank() : dim;
  if (has_vector) {
    check_roles(call, call.tensor(0)->sym_sizes(), 1U << per_column_,
                dim == -1 ? Columns{} : Columns{dim, "index of x along dim"});
  }
  if (!map.packed) return;
  c10::SymInt& size = map.shape[map.dim];
  if (!holds((size % 2).sym_eq(0))) {
    fail(call, "x has size ", size, " along dimension ", map.dim,
         ", but a packed size must be even");
  }
  size = size / 2;
}

}  // namespace fusewise::ops
