#include "products/decode_attention.h"

#include "call/checks.h"
#include "cuda/decode/attention.h"
#include "products/kernel_operands.h"
#include "tensor/plan_builder.h"

namespace fusewise::products {
namespace {

// Takes the tensors of a call, and remembers whether the kernel can read them all.
class AttentionOperands {
 public:
  explicit AttentionOperands(const Tensor& query) : query_(query) {}

  [[nodiscard]] bool fit() const { return fit_; }

  cuda::Heads heads(const OptionalTensor& given, int64_t count, int64_t width) {
    if (!given) return {};
    const Tensor tensor = given->expand({query_.size(0), count, 1, width});
    fit_ = fit_ && is_plain(tensor, query_) && tensor.stride(3) == 1;
    if (!fit_) return {};
    const auto bytes = [&](int d) {
      return tensor.size(d) > 1 ? tensor.stride(d) * tensor.element_size() : 0;
    };
    const cuda::Heads found{static_cast<const char*>(tensor.const_data_ptr()), bytes(0), bytes(1)};
    fit_ = (reinterpret_cast<intptr_t>(found.data) | bytes(0) | bytes(1)) % 16 == 0;
    return found;
  }

  template <class T>
  T* dense(const Tensor& tensor, at::ScalarType dtype, c10::IntArrayRef sizes) const {
    TORCH_CHECK(
        tensor.device() == query_.device() && tensor.scalar_type() == dtype &&
            tensor.sizes() == sizes && tensor.is_contiguous() &&
            reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % (tensor.dim() == 4 ? 16 : 1) ==
                0,
        "fusewise: a tensor of the cache is ", tensor.toString(), tensor.sizes(),
        ", but must be a dense ", dtype, sizes);
    return static_cast<T*>(tensor.mutable_data_ptr());
  }

 private:
  const Tensor& query_;
  bool fit_ = true;
};

}  // namespace

OptionalTensor decode_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Rotation>& rotation, const LayerCache& cache,
                                double scale, std::optional<double> softcap) {
  const int64_t sequences = query.size(0), heads = query.size(1), width = query.size(3);
  const int64_t kv_heads = key.size(1), slots = cache.keys.size(2);
  TORCH_CHECK(query.numel() > 0 && slots > 0 && kv_heads > 0 && heads % kv_heads == 0,
              "fusewise: ", heads, " query heads cannot share ", kv_heads, " keys");
  const bool has_dtype = ops::is_float(query.scalar_type()) && query.scalar_type() != at::kDouble;
  if (!query.is_cuda() || !has_dtype || width % 8 != 0 || width > cuda::kWidestHead) return {};

  AttentionOperands operands(query);
  cuda::DecodeAttention call{};
  call.dtype = ops::engine_dtype(query.scalar_type());
  call.sequences = int(sequences);
  call.kv_heads = int(kv_heads);
  call.group = int(heads / kv_heads);
  call.width = int(width);
  call.query = operands.heads(query, heads, width);
  call.key = operands.heads(key, kv_heads, width);
  call.value = operands.heads(value, kv_heads, width);
  if (rotation) {
    call.pairs = {rotation->cos.size(-1), rotation->interleaved};
    TORCH_CHECK(call.pairs.columns % 2 == 0 && call.pairs.columns <= width,
                "fusewise: ", call.pairs.columns, " of ", width, " columns cannot be rotated");
    if (call.pairs.columns % (rotation->interleaved ? 8 : 16) != 0) return {};
    call.cos = operands.heads(rotation->cos, 1, call.pairs.columns);
    call.sin = operands.heads(rotation->sin, 1, call.pairs.columns);
    if (const std::optional<Norm>& norm = rotation->norm) {
      call.normalizes = true;
      call.norm = norm->options(query.scalar_type());
      call.query_weight = operands.heads(norm->weight, 1, width);
      call.key_weight = operands.heads(rotation->key_weight, 1, width);
    }
  }
  if (!operands.fit()) return {};

  call.keys =
      operands.dense<char>(cache.keys, query.scalar_type(), {sequences, kv_heads, slots, width});
  call.values = operands.dense<char>(cache.values, query.scalar_type(), cache.keys.sizes());
  call.slots = int(slots);
  call.position = operands.dense<int64_t>(cache.position, at::kLong, {});
  call.positions = cache.visible.size(-1);
  call.visible = operands.dense<bool>(cache.visible, at::kBool, {sequences, call.positions});
  call.finished = operands.dense<unsigned>(cache.finished, at::kInt, {sequences, heads});
  call.scale = float(scale);
  call.softcap = float(softcap.value_or(0));
#ifdef FUSEWISE_WITH_CUDA
  const c10::DeviceGuard on_its_device(query.device());
  call.splits = cuda::attention_splits(call);
  Tensor result = at::empty({sequences, 1, heads, width}, query.options());
  const Tensor partials =
      at::empty({sequences, heads, call.splits, width + 2}, query.options().dtype(at::kFloat));
  call.result = static_cast<char*>(result.mutable_data_ptr());
  call.partials = partials.mutable_data_ptr<float>();
  cuda::launch_decode_attention(call, ops::current_stream(query.device()));
  return result;
#else
  return {};
#endif
}

}  // namespace fusewise::products
