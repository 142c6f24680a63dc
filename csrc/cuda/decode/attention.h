// Attention of one new token for each sequence, over a cache whose filled length is on the device.
// The same launch norms and rotates the query and the key, and writes key and value to the cache.
#pragma once

#include "engine/engine.h"
#include "math/common/options.h"

namespace fusewise::cuda {

constexpr int kWidestHead = 256;  // A head's width is also a multiple of 8.

// Dense vectors that start at multiples of 16 bytes, one for each sequence and head.
struct Heads {
  const char* data = nullptr;
  int64_t sequence_stride = 0;  // In bytes.
  int64_t head_stride = 0;
};

struct DecodeAttention {
  DType dtype;                            // Of every tensor of numbers.
  int sequences, kv_heads, group, width;  // `group` query heads share a key.
  Heads query, key, value;

  // The rotary embedding, of the first `pairs.columns`, and the RMSNorm before it. Those
  // columns, or each half of them, are a multiple of 8.
  RotaryPairs pairs;
  Heads cos, sin;
  bool normalizes;
  Heads query_weight, key_weight;
  RowOptions<float> norm;

  // [sequences, kv_heads, slots, width]. Position p lies in slot p % slots, and a token sees as
  // many as there are slots, itself included.
  char *keys, *values;
  int slots;
  const int64_t* position;  // Of the new token.
  const bool* visible;      // [sequences, positions]
  int64_t positions;

  float scale;
  float softcap;  // 0 for none.
  char* result;   // [sequences, kv_heads * group, width]

  // Several blocks may share a head's keys, and the last to finish joins their results.
  int splits;
  float* partials;     // [sequences, kv_heads * group, splits, width + 2]
  unsigned* finished;  // A 0 for each sequence and query head, which it leaves so.
};

// For a call whose sizes are set.
int attention_splits(const DecodeAttention& call);

void launch_decode_attention(const DecodeAttention& call, Stream stream);

}  // namespace fusewise::cuda
