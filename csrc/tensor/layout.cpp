#include "tensor/layout.h"

#include "call/checks.h"

namespace fusewise::ops {
namespace {

bool is_concrete_and_contiguous(const Tensor& tensor) {
  return !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.is_contiguous();
}

// The dimensions along which a tensor really moves, innermost first.
Order moving_dims(const Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const c10::SymIntArrayRef strides = tensor.sym_strides();
  Order dims;
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    if (is_one(sizes[d]) || TORCH_GUARD_OR_FALSE(strides[d].sym_eq(0))) continue;
    auto* place = dims.end();
    while (place != dims.begin() && TORCH_GUARD_OR_FALSE(strides[d].sym_lt(strides[place[-1]]))) {
      --place;
    }
    dims.insert(place, d);
  }
  return dims;
}

// That of the first tensor that is broadcast least. Null ones are skipped.
Order memory_order(c10::ArrayRef<const Tensor*> tensors, int64_t rank) {
  if (std::ranges::all_of(tensors,
                          [](const Tensor* t) { return !t || is_concrete_and_contiguous(*t); })) {
    return row_major(rank);
  }
  Order moving;
  for (const Tensor* tensor : tensors) {
    if (!tensor || tensor->dim() <= int64_t(moving.size())) continue;
    Order dims = moving_dims(*tensor);
    if (dims.size() <= moving.size()) continue;
    for (int64_t& d : dims) d += rank - tensor->dim();
    moving = std::move(dims);
  }
  // The other dimensions keep their places.
  Order order = row_major(rank);
  const auto* next = moving.begin();
  for (int64_t& d : order) {
    if (std::find(moving.begin(), moving.end(), d) != moving.end()) d = *next++;
  }
  return order;
}

// Broadcasts `shape`, which is that of `earlier`, with input i.
void widen(const Call& call, int i, std::string_view earlier, Shape& shape) {
  const c10::SymIntArrayRef sizes = call.tensor(i)->sym_sizes();
  const size_t shared = std::min(sizes.size(), shape.size());
  for (size_t back = 1; back <= shared; ++back) {
    const c10::SymInt& size = sizes[sizes.size() - back];
    const c10::SymInt& so_far = shape[shape.size() - back];
    if (is_one(size) || is_one(so_far) || holds(size.sym_eq(so_far))) continue;
    fail(call, call.op.name_of(i), " has shape ", sizes, ", but must broadcast with ",
         c10::SymIntArrayRef(shape), ", the shape of ", earlier);
  }
  for (size_t back = 1; back <= shared; ++back) {
    if (is_one(shape[shape.size() - back])) {
      shape[shape.size() - back] = sizes[sizes.size() - back];
    }
  }
  shape.insert(shape.begin(), sizes.begin(), sizes.end() - shared);
}

}  // namespace

Shape broadcast_shape(const Call& call) {
  const InputMask inputs = call.op.data_inputs();
  Shape shape;

  std::string_view earlier;
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = has_bit(inputs, i) ? call.tensor(i) : nullptr;
    if (!input) continue;
    const c10::SymIntArrayRef sizes = input->sym_sizes();
    if (earlier.empty()) {
      shape.assign(sizes.begin(), sizes.end());
      earlier = call.op.name_of(i);
      continue;
    }
    if (!concrete_and_equal(sizes, shape)) widen(call, i, earlier, shape);
    earlier = "the inputs before it";
  }
  return shape;
}

Order row_major(int64_t rank) {
  Order order;
  for (int64_t d = rank - 1; d >= 0; --d) order.push_back(d);
  return order;
}

Order order_of(const Tensor& tensor) { return memory_order(&tensor, tensor.dim()); }

Order data_order(const Call& call, int64_t rank, const Tensor* also) {
  c10::SmallVector<const Tensor*, 4> tensors;
  for (int i = 0; i < call.op.inputs(); ++i) {
    if (has_bit(call.op.data_inputs(), i)) tensors.push_back(call.tensor(i));
  }
  tensors.push_back(also);
  return memory_order(tensors, rank);
}

Order result_order(const Call& call, int64_t rank) {
  return call.outs.empty() ? data_order(call, rank) : memory_order(&call.outs[0].toTensor(), rank);
}

Shape dense_strides(c10::SymIntArrayRef shape, const Order& order) {
  const auto missing = int64_t(order.size() - shape.size());
  Shape strides(shape.size());
  c10::SymInt stride = 1;
  for (const int64_t d : order) {
    if (d < missing) continue;
    strides[d - missing] = stride;
    stride *= shape[d - missing].max(1);
  }
  return strides;
}

Shape strides_like(const Tensor* model, c10::SymIntArrayRef shape, const Order& order) {
  if (model && is_concrete_and_contiguous(*model) && model->numel() > 0 &&
      concrete_and_equal(model->sym_sizes(), shape) &&
      std::ranges::is_sorted(order, std::greater<>())) {
    return Shape(model->sym_strides().begin(), model->sym_strides().end());
  }
  Shape strides = dense_strides(shape, order);
  if (!model || model->dim() != int64_t(shape.size())) return strides;
  const c10::SymIntArrayRef sizes = model->sym_sizes();
  const c10::SymIntArrayRef theirs = model->sym_strides();
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!TORCH_STATICALLY_KNOWN_TRUE(sizes[d].sym_eq(shape[d]))) return strides;
    if (!is_one(shape[d]) && !TORCH_STATICALLY_KNOWN_TRUE(theirs[d].sym_eq(strides[d]))) {
      return strides;
    }
  }
  return Shape(theirs.begin(), theirs.end());
}

}  // namespace fusewise::ops
