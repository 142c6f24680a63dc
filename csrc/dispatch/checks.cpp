#include "dispatch/checks.h"

namespace fusewise::ops {

void check_given(const Call& call) {
  const auto check = [&](const c10::IValue& value, const std::string& name) {
    if (value.isTensor() && value.toTensor().defined()) return;
    fail(call, name, " is None, but must be a tensor");
  };
  for (int i = 0; i < call.op.inputs(); ++i) {
    if (has_bit(call.op.required_tensors(), i)) check(call.args[i], call.op.name_of(i));
  }
  for (size_t i = 0; i < call.outs.size(); ++i) check(call.outs[i], call.op.signature().outs[i]);
}

std::string dtype_name(ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

void check_float(const Call& call, std::string_view name, ScalarType dtype) {
  if (is_float(dtype)) return;
  fail(call, name, " is ", dtype_name(dtype),
       ", but must be float32, float16, bfloat16 or float64");
}

const Tensor* float_input(const Call& call, int position) {
  const Tensor* input = call.tensor(position);
  if (input) check_float(call, call.op.name_of(position), input->scalar_type());
  return input;
}

ScalarType promoted_dtype(const Call& call, InputMask inputs) {
  ScalarType by_rank[2] = {ScalarType::Undefined, ScalarType::Undefined};
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = has_bit(inputs, i) ? float_input(call, i) : nullptr;
    if (!input) continue;
    ScalarType& so_far = by_rank[input->dim() > 0 ? 1 : 0];
    so_far = so_far == ScalarType::Undefined ? input->scalar_type()
                                             : c10::promoteTypes(so_far, input->scalar_type());
  }
  return by_rank[by_rank[1] == ScalarType::Undefined ? 0 : 1];
}

void check_dtype(const Call& call, int position, ScalarType dtype) {
  const ScalarType given = call.tensor(position)->scalar_type();
  if (given != dtype) {
    fail(call, call.op.name_of(position), " is ", dtype_name(given), ", but must be ",
         dtype_name(dtype));
  }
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

ScalarType float_dtype(const Call& call, int position, ScalarType usual) {
  const ScalarType dtype = call.option(position, usual);
  check_float(call, "out_dtype", dtype);
  return dtype;
}

void check_vector(const Call& call, int position, const c10::SymInt& length, const char* what) {
  const Tensor* vector = call.tensor(position);
  if (!vector || (vector->dim() == 1 && holds(vector->sym_size(0).sym_eq(length)))) return;
  fail(call, call.op.name_of(position), " has shape ", vector->sym_sizes(),
       ", but must have shape [", length, "], one value for each ", what);
}

void check_shape(const Call& call, std::string_view name, const Tensor& tensor,
                 c10::SymIntArrayRef shape) {
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); };
  if (std::ranges::equal(tensor.sym_sizes(), shape, same)) return;
  fail(call, name, " has shape ", tensor.sym_sizes(), ", but must have shape ", shape);
}

void check_rank(const Call& call, int position, int64_t least) {
  const Tensor& input = call.args[position].toTensor();
  if (input.dim() >= least) return;
  fail(call, call.op.name_of(position), " has shape ", input.sym_sizes(),
       ", but must have at least ", least, least == 1 ? " dimension" : " dimensions");
}

}  // namespace fusewise::ops
