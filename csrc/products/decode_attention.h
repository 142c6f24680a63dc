// One step of attention over a cache, in one kernel (cuda/decode/attention.h).
#pragma once

#include "products/few_rows.h"

namespace fusewise::products {

// The arguments of `rope`, or with a norm those of `rms_norm_rope`. The norm's weight is the
// query's.
struct Rotation {
  Tensor cos, sin;  // [sequences, 1, 1, columns]
  bool interleaved;
  std::optional<Norm> norm;
  OptionalTensor key_weight;
};

struct LayerCache {
  Tensor keys, values;  // [sequences, kv heads, slots, width]
  Tensor position;      // One int64, which must be below the number of positions.
  Tensor visible;       // Bool, [sequences, positions]
  Tensor finished;      // An int32 0 for each sequence and query head.
};

// Of a query, key and value of shape [sequences, heads, 1, width]. The result is [sequences, 1,
// heads, width]. It gives nothing, and writes nothing, where the kernel cannot run.
OptionalTensor decode_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Rotation>& rotation, const LayerCache& cache,
                                double scale, std::optional<double> softcap);

}  // namespace fusewise::products
