#include "tensor/plan_builder.h"

namespace fusewise::ops {

namespace {

// In the order of DType.
constexpr ScalarType kDtypes[] = {at::kFloat,  at::kHalf,          at::kBFloat16,
                                  at::kDouble, at::kInt,           at::kLong,
                                  at::kChar,   at::kFloat8_e4m3fn, at::kFloat8_e5m2};

}  // namespace

DType engine_dtype(ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype);
  TORCH_INTERNAL_ASSERT(found != std::end(kDtypes), "fusewise: an unchecked dtype, ", dtype);
  return DType(found - kDtypes);
}

ScalarType torch_dtype(DType dtype) { return kDtypes[int(dtype)]; }

ScalarType compute_dtype(c10::ArrayRef<Tensor> tensors) {
  const auto is_double = [](const Tensor& t) {
    return t.defined() && t.scalar_type() == at::kDouble;
  };
  return std::ranges::any_of(tensors, is_double) ? at::kDouble : at::kFloat;
}

View View::of(const Tensor& tensor, int64_t rank) {
  auto* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  View view{{data, engine_dtype(tensor.scalar_type())}, c10::DimVector(rank, 0)};
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) {
      view.strides[rank - sizes.size() + d] = strides[d] * size_of(view.operand.dtype);
    }
  }
  return view;
}

View View::to_write(const Tensor& tensor, int64_t rank) {
  static_cast<void>(tensor.mutable_data_ptr());
  return of(tensor, rank);
}

View View::along(const Tensor& vector, int64_t dim, int64_t rank) {
  View view = of(vector, rank);
  std::swap(view.strides[dim], view.strides.back());
  return view;
}

View View::constant(double value, int64_t rank) {
  return {{nullptr, DType::Float32, value}, c10::DimVector(rank, 0)};
}

View View::half(int which, int64_t dim, int64_t size, bool interleaved) const {
  View view = *this;
  view.operand.data += which * strides[dim] * (interleaved ? 1 : size);
  if (interleaved) view.strides[dim] *= 2;
  return view;
}

PlanBuilder::PlanBuilder(Plan& plan, c10::IntArrayRef shape, const Order& order, bool rows)
    : plan_(plan), rows_(rows) {
  plan.rank = 0;
  const int64_t row_dim = rows ? int64_t(shape.size()) - 1 : -1;
  if (rows) dims_.push_back(row_dim);
  for (const int64_t d : order) {
    if (shape[d] != 1 && d != row_dim) dims_.push_back(d);
  }
  for (const int64_t d : dims_) plan.dim[plan.rank++] = {shape[d], {}};
}

void PlanBuilder::place(int slot, const View& view) {
  plan_.operand[slot] = view.operand;
  if (view.operand.dtype == DType::Float64) plan_.precision = Precision::Double;
  for (int d = 0; d < plan_.rank; ++d) plan_.dim[d].stride[slot] = view.strides[dims_[d]];
}

void PlanBuilder::coalesce_dimensions() {
  if (plan_.rank == 0) plan_.dim[plan_.rank++] = {1, {}};
  int last = 0;
  for (int d = 1; d < plan_.rank; ++d) {
    Dim& inner = plan_.dim[last];
    const Dim& outer = plan_.dim[d];
    bool joins = !rows_ || last > 0;
    for (int s = 0; s < slot::kCount; ++s) joins &= outer.stride[s] == inner.size * inner.stride[s];
    if (joins) {
      inner.size *= outer.size;
    } else {
      plan_.dim[++last] = outer;
    }
  }
  plan_.rank = last + 1;
}

}  // namespace fusewise::ops
