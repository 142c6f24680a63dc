#include "ops/checks.h"

namespace fusewise::ops {

std::string dtype_name(ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

void check_float(const Call& call, std::string_view name, ScalarType dtype) {
  if (is_float(dtype)) return;
  fail(call, name, " is ", dtype_name(dtype), ", but must be float32, float16, bfloat16 or float64");
}

const Tensor* float_input(const Call& call, int position) {
  const Tensor* input = call.tensor(position);
  if (input) check_float(call, call.op.name_of(position), input->scalar_type());
  return input;
}

ScalarType float_dtype(const Call& call, int position, ScalarType usual) {
  const ScalarType dtype = call.option(position, usual);
  check_float(call, "out_dtype", dtype);
  return dtype;
}

void check_vector(const Call& call, int position, const c10::SymInt& length, const char* what) {
  const Tensor* vector = call.tensor(position);
  if (!vector || (vector->dim() == 1 && holds(vector->sym_size(0).sym_eq(length)))) return;
  fail(call, call.op.name_of(position), " has shape ", vector->sym_sizes(), ", but must have shape [",
       length, "], one value for each ", what);
}

void check_shape(const Call& call, std::string_view name, const Tensor& tensor, c10::SymIntArrayRef shape) {
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); };
  if (std::ranges::equal(tensor.sym_sizes(), shape, same)) return;
  fail(call, name, " has shape ", tensor.sym_sizes(), ", but must have shape ", shape);
}

void check_rank(const Call& call, int position, int64_t least) {
  const Tensor& input = call.args[position].toTensor();
  if (input.dim() >= least) return;
  fail(call, call.op.name_of(position), " has shape ", input.sym_sizes(), ", but must have at least ",
       least, least == 1 ? " dimension" : " dimensions");
}

}  // namespace fusewise::ops
