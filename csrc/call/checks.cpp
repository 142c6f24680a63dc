#include "call/checks.h"

#include "call/shape.h"

namespace fusewise::ops {
namespace {

// Null if the dtype is among them, and else their names.
const char* unless_among(ScalarType dtype, Dtypes dtypes) {
  switch (dtypes) {
    case Dtypes::Float:
      return is_float(dtype) ? nullptr : "float32, float16, bfloat16 or float64";
    case Dtypes::FloatOrInt32:
      return is_float(dtype) || dtype == at::kInt ? nullptr
                                                  : "float32, float16, bfloat16, float64 or int32";
    case Dtypes::Float32:
      return dtype == at::kFloat ? nullptr : "float32";
    case Dtypes::Int64:
      return dtype == at::kLong ? nullptr : "int64";
    default:
      return nullptr;
  }
}

void check_dtype(const Call& call, const char* name, ScalarType dtype, Dtypes dtypes) {
  if (const char* accepted = unless_among(dtype, dtypes)) {
    fail(call, name, " is ", dtype_name(dtype), ", but must be ", accepted);
  }
}

void check_broadcast_to(const Call& call, const char* name, const Tensor& input,
                        c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef sizes = input.sym_sizes();
  const auto fits = [](const c10::SymInt& size, const c10::SymInt& wanted) {
    return is_one(size) || holds(size.sym_eq(wanted));
  };
  if (sizes.size() <= shape.size() &&
      std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(), fits)) {
    return;
  }
  fail(call, name, " has shape ", sizes, ", but must broadcast to ", shape);
}

// The first rotary input says how many columns are in pairs.
void check_rotary(const Call& call, const char* name, const Tensor& input,
                  c10::SymIntArrayRef shape) {
  const auto& declared = call.op.declaration().inputs;
  const int first = int(std::ranges::find_if(declared, &OperandInfo::rotary) - declared.begin());
  check_rank(call, first, 1);
  const c10::SymInt columns = call.tensor(first)->sym_size(-1);
  if (!holds((columns % 2).sym_eq(0)) || !holds(columns.sym_le(shape.back()))) {
    fail(call, name, " has ", columns, " columns, but must have an even number, and at most x's ",
         shape.back());
  }
  if (input.dim() == 0 || !holds(input.sym_size(-1).sym_eq(columns))) {
    fail(call, name, " has shape ", input.sym_sizes(), ", but must have ", columns,
         " columns like ", call.op.name_of(first));
  }
  check_broadcast_to(call, name, input, with_last(shape, columns));
}

void check_role(const Call& call, const OperandInfo& info, const Tensor& input,
                c10::SymIntArrayRef shape, Columns columns) {
  switch (info.role) {
    case Role::Data:
      return check_shape(call, info.name, input, shape);
    case Role::Broadcast:
      return;
    case Role::BroadcastTo:
      return (info.rotary ? check_rotary : check_broadcast_to)(call, info.name, input, shape);
    case Role::PerColumn: {
      const c10::SymInt& length = *(columns.dim + (columns.dim < 0 ? shape.end() : shape.begin()));
      if (input.dim() == 1 && holds(input.sym_size(0).sym_eq(length))) return;
      fail(call, info.name, " has shape ", input.sym_sizes(), ", but must have shape [", length,
           "], one value for each ", columns.noun);
    }
    case Role::PerRow:
      if (info.keepdim) return check_shape(call, info.name, input, with_last(shape, 1));
      return check_shape(call, info.name, input, shape.slice(0, shape.size() - 1));
    case Role::PerTensor:
      if (holds(input.sym_numel().sym_eq(1))) return;
      fail(call, info.name, " has shape ", input.sym_sizes(), ", but must have one element");
    case Role::Index: {
      // Each row has from one index to as many as it has columns.
      const c10::SymInt count = input.dim() > 0 ? input.sym_size(-1).min(shape.back()).max(1) : 1;
      return check_shape(call, info.name, input, with_last(shape, count));
    }
  }
}

}  // namespace

std::string dtype_name(ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

void check_given(const Call& call) {
  const auto check = [&](const c10::IValue& value, const OperandInfo& info) {
    if (info.kind != Kind::Tensor || (value.isTensor() && value.toTensor().defined())) return;
    fail(call, info.name, " is None, but must be a tensor");
  };
  for (int i = 0; i < call.op.inputs(); ++i) check(call.args[i], call.op.input(i));
  for (int r = 0; r < int(call.outs.size()); ++r) check(call.outs[r], call.op.result(r));
}

void check_dtypes(const Call& call) {
  for (int i = 0; i < call.op.inputs(); ++i) {
    const OperandInfo& info = call.op.input(i);
    if (const Tensor* input = call.tensor(i)) {
      check_dtype(call, info.name, input->scalar_type(), info.dtypes);
    }
  }
}

void check_roles(const Call& call, c10::SymIntArrayRef shape, InputMask inputs, Columns columns) {
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = has_bit(inputs, i) ? call.tensor(i) : nullptr;
    if (input) check_role(call, call.op.input(i), *input, shape, columns);
  }
}

void check_shape(const Call& call, std::string_view name, const Tensor& tensor,
                 c10::SymIntArrayRef shape) {
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); };
  if (concrete_and_equal(tensor.sym_sizes(), shape)) return;
  if (std::ranges::equal(tensor.sym_sizes(), shape, same)) return;
  fail(call, name, " has shape ", tensor.sym_sizes(), ", but must have shape ", shape);
}

void check_out(const Call& call, int index, c10::SymIntArrayRef shape, ScalarType dtype) {
  const Tensor& out = call.outs[index].toTensor();
  const char* const name = call.op.result(index).name;
  check_shape(call, name, out, shape);
  if (out.scalar_type() == dtype) return;
  fail(call, name, " is ", dtype_name(out.scalar_type()), ", but must be ", dtype_name(dtype),
       " like the result", index == 0 ? "; out_dtype= changes that" : "");
}

void check_rank(const Call& call, int position, int64_t least) {
  const Tensor& input = call.args[position].toTensor();
  if (input.dim() >= least) return;
  fail(call, call.op.name_of(position), " has shape ", input.sym_sizes(),
       ", but must have at least ", least, least == 1 ? " dimension" : " dimensions");
}

ScalarType promoted_dtype(const Call& call) {
  ScalarType by_rank[2] = {ScalarType::Undefined, ScalarType::Undefined};
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = has_bit(call.op.data_inputs(), i) ? call.tensor(i) : nullptr;
    if (!input) continue;
    ScalarType& so_far = by_rank[input->dim() > 0 ? 1 : 0];
    so_far = so_far == ScalarType::Undefined ? input->scalar_type()
                                             : c10::promoteTypes(so_far, input->scalar_type());
  }
  return by_rank[by_rank[1] == ScalarType::Undefined ? 0 : 1];
}

ScalarType float_dtype(const Call& call, int position, ScalarType usual) {
  const ScalarType dtype = call.option(position, usual);
  check_dtype(call, "out_dtype", dtype, Dtypes::Float);
  return dtype;
}

double non_negative(const Call& call, int position) {
  const double value = call.args[position].toDouble();
  if (!(value >= 0)) {
    fail(call, call.op.name_of(position), " is ", value, ", but must be zero or positive");
  }
  return value;
}

int choice(const Call& call, int position, std::initializer_list<std::string_view> accepted) {
  const std::string_view given = call.args[position].toStringView();
  const auto* found = std::ranges::find(accepted, given);
  if (found != accepted.end()) return int(found - accepted.begin());
  std::string list;
  for (const std::string_view& name : accepted) {
    if (!list.empty()) list += &name + 1 == accepted.end() ? " or " : ", ";
    list += c10::str("'", name, "'");
  }
  fail(call, call.op.name_of(position), " is '", given, "', but must be ", list);
}

}  // namespace fusewise::ops
