// Argument checks. A message names the op, the argument, what came and what is accepted.
#pragma once

#include "dispatch/op.h"

namespace fusewise::ops {

template <class Error = c10::Error, class... Parts>
[[noreturn]] C10_NOINLINE void fail(const Call& call, const Parts&... parts) {
  throw Error({__func__, __FILE__, __LINE__},
              c10::str("fusewise.", call.op.signature().name, ": ", parts...));
}

// For a size that may be unknown until a compiled graph runs, this becomes a check in the graph.
inline bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

// torch lets None pass for any tensor, also for one that is not optional.
void check_given(const Call& call);

std::string dtype_name(ScalarType dtype);

constexpr bool is_float(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

void check_float(const Call& call, std::string_view name, ScalarType dtype);

// The argument, if it is a tensor, which must then be of a floating-point dtype.
const Tensor* float_input(const Call& call, int position);

// Of the float tensors among these inputs. As in torch, a 0-d tensor counts only where no other has
// dimensions.
ScalarType promoted_dtype(const Call& call, InputMask inputs);

void check_dtype(const Call& call, int position, ScalarType dtype);

double non_negative(const Call& call, int position);

// Which of these strings the argument is.
int choice(const Call& call, int position, std::initializer_list<std::string_view> accepted);

// `out_dtype`, or `usual` if it is None.
ScalarType float_dtype(const Call& call, int position, ScalarType usual);

// That the input, if given, is 1-D with `length` elements: one for each `what`.
void check_vector(const Call& call, int position, const c10::SymInt& length, const char* what);

void check_shape(const Call& call, std::string_view name, const Tensor& tensor,
                 c10::SymIntArrayRef shape);

void check_rank(const Call& call, int position, int64_t least);

}  // namespace fusewise::ops
