// Argument checks. A message names the op, the argument, what came and what is accepted.
#pragma once

#include "call/op.h"

namespace fusewise::ops {

template <class Error = c10::Error, class... Parts>
[[noreturn]] C10_NOINLINE void fail(const Call& call, const Parts&... parts) {
  throw Error({__func__, __FILE__, __LINE__},
              c10::str("fusewise.", call.op.name(), ": ", parts...));
}

// For a size that may be unknown until a compiled graph runs, this becomes a check in the graph.
inline bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

std::string dtype_name(ScalarType dtype);

constexpr bool is_float(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

// That no required tensor is None, which torch lets pass.
void check_given(const Call& call);

// That each input has one of the dtypes that it declares.
void check_dtypes(const Call& call);

// What the per-column inputs run along, and what an error calls one step of it.
struct Columns {
  int64_t dim = -1;
  const char* noun = "column of x";
};

// That each of these inputs has the shape that its role demands beside data of this shape.
// broadcast_shape() checks the Broadcast ones as it finds that shape.
void check_roles(const Call& call, c10::SymIntArrayRef shape, InputMask inputs = ~0U,
                 Columns columns = {});

void check_shape(const Call& call, std::string_view name, const Tensor& tensor,
                 c10::SymIntArrayRef shape);

// That the `out` for result number `index` has that result's shape and dtype.
void check_out(const Call& call, int index, c10::SymIntArrayRef shape, ScalarType dtype);

void check_rank(const Call& call, int position, int64_t least);

// Of the data inputs. As in torch, a 0-d tensor counts only where no other has dimensions.
ScalarType promoted_dtype(const Call& call);

// The option `out_dtype`, which must be a float dtype, or `usual` if it is None or absent.
ScalarType float_dtype(const Call& call, int position, ScalarType usual);

double non_negative(const Call& call, int position);

// Which of these strings the argument is.
int choice(const Call& call, int position, std::initializer_list<std::string_view> accepted);

}  // namespace fusewise::ops
