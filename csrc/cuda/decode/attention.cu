// A block takes a run of the keys of one head, for up to four of the queries that share them. A few
// lanes share a key, and each such team keeps a running softmax of its own keys.
//
// Weights push its code out of every cache between two launches, and for a short context fetching
// that code is most of its time. So little of it is unrolled.
#include "cuda/common/precision.cuh"

#include <algorithm>
#include <cfloat>

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/decode/attention.h"
#include "math/rowwise/rotary.h"

namespace fusewise::cuda {
namespace {

constexpr int kAttentionWarps = 8;
constexpr int kAttentionThreads = kAttentionWarps * kWarp;

struct AttentionArguments {
  DecodeAttention call;
  int lanes;  // Of a team: a power of two.
  bool launch_dependents;
};

// More of them read the keys less often, and fewer spread a short context over more SMs.
int queries_of_a_block(const DecodeAttention& call) {
  const int64_t keys = int64_t{call.sequences} * call.kv_heads * call.group * call.slots;
  if (keys <= tuning::kMostKeysOfSingleQueries) return 1;
  return call.group > 2 ? 4 : call.group;
}

template <DType kType, int kQueries>
class AttentionThread {
 public:
  FUSEWISE_INLINE AttentionThread(const AttentionArguments& args, float* shared)
      : call_(args.call), lanes_(args.lanes), shared_(shared) {
    const int blocks = (call_.group + kQueries - 1) / kQueries;
    kv_head_ = blockIdx.y / blocks;
    const int first = blockIdx.y % blocks * kQueries;
    queries_ = min(kQueries, call_.group - first);
    first_query_ = kv_head_ * call_.group + first;
    column_ = threadIdx.x % lanes_ * kShare;
    team_ = threadIdx.x / lanes_, teams_ = kAttentionThreads / lanes_;
    head_bytes_ =
        (int64_t{sequence()} * call_.kv_heads + kv_head_) * call_.slots * call_.width * kSize;
  }

  FUSEWISE_INLINE void run() {
    position_ = int(*call_.position);
    lap_ = position_ - position_ % call_.slots;
    const int count = min(position_ + 1, call_.slots);
    const int span = max(tuning::kFewestKeysOfABlock, (count + call_.splits - 1) / call_.splits);
    const int splits = (count + span - 1) / span;
    if (int(blockIdx.z) >= splits) return;
    const int begin = position_ + 1 - count + blockIdx.z * span;
    const int end = min(begin + span, position_ + 1);

    prefetch_keys(begin, end);
    __shared__ uint4 fresh[kQueries + 2][kWidestHead * kSize / 16];  // Queries, key and value.
    if (warp_index() * kWarp < (kQueries + 2) * lanes_) prepare(fresh, end > position_);
    __syncthreads();

    float queries[kQueries][kShare] = {};
    FUSEWISE_UNROLL(q, kQueries) {
      Words words = {};
      if (has_column()) load(reinterpret_cast<char*>(fresh[q]), words);
      FUSEWISE_UNROLL(i, kShare) queries[q][i] = element<kType>(words, i);
    }
    Running running[kQueries];
#pragma unroll 1
    for (int first = begin; first < end; first += kKeys * teams_) {
      prefetch_keys(first + kKeys * teams_, end);
      attend(first, end, queries, reinterpret_cast<char*>(fresh[kQueries]),
             reinterpret_cast<char*>(fresh[kQueries + 1]), running);
    }
    hand_over(running);
    __syncthreads();
    join(splits);
  }

 private:
  using M = math::Approximate<float, math::Full>;
  static constexpr int kSize = size_of(kType);
  static constexpr int kKeys = 8 / kSize;  // That a team has in flight.
  using Words = uint32_t[kShare * kSize / 4];

  // Over the keys so far. Its top stays finite, so that no key at all gives no NaN.
  struct Running {
    float top = -FLT_MAX;
    float sum = 0;  // Of e^(score - top), as the values are weighted.
    float values[kShare] = {};

    FUSEWISE_INLINE void raise(float new_top) {
      const float factor = M::exp_factor(top - new_top);
      top = new_top;
      sum *= factor;
      FUSEWISE_UNROLL(i, kShare) values[i] *= factor;
    }
  };

  static FUSEWISE_INLINE int sequence() { return blockIdx.x; }
  FUSEWISE_INLINE bool has_column() const { return column_ < call_.width; }

  FUSEWISE_INLINE char* cached(char* cache, int position) const {
    const int slot = position - lap_ + (position < lap_ ? call_.slots : 0);
    return cache + head_bytes_ + int64_t{slot} * (call_.width * kSize);
  }

  FUSEWISE_INLINE void load(const char* vector, Words& words) const {
    load_words<sizeof(Words)>(vector + column_ * kSize, words);
  }

  FUSEWISE_INLINE int position_of(int first, int k) const { return first + k * teams_ + team_; }

  // Those of one turn.
  FUSEWISE_INLINE void prefetch_keys(int first, int end) const {
#pragma unroll 1
    for (int k = 0; k < kKeys; ++k) {
      const int position = position_of(first, k);
      if (position >= end || !has_column()) return;
      prefetch(cached(call_.keys, position) + column_ * kSize);
      prefetch(cached(call_.values, position) + column_ * kSize);
    }
  }

  // Its words stay as they are if there is no such tensor.
  static FUSEWISE_INLINE void read(const Heads& heads, int head, int column, Words& words) {
    if (heads.data == nullptr) return;
    const char* vector = heads.data + sequence() * heads.sequence_stride + head * heads.head_stride;
    load_words<sizeof(Words)>(vector + column * kSize, words);
  }

  // A team makes one vector of the new token. The first block that has the token caches it.
  FUSEWISE_INLINE void prepare(uint4 (*fresh)[kWidestHead * kSize / 16], bool has_token) const {
    using Formula = math::RmsNormRope;
    const bool is_query = team_ < kQueries;
    const bool is_value = team_ > kQueries;
    const bool is_used = team_ < kQueries + 2 && has_column();
    const bool normalizes = call_.normalizes && !is_value, interleaved = call_.pairs.interleaved;
    const Heads& heads = is_query ? call_.query : is_value ? call_.value : call_.key;
    const Heads& weights = is_query ? call_.query_weight : call_.key_weight;
    const bool has_weights = normalizes && weights.data != nullptr;
    const int head = is_query ? first_query_ + min(team_, queries_ - 1) : kv_head_;
    const int half = int(call_.pairs.columns) / 2;
    const bool turns = !is_value && column_ < 2 * half;
    const int partners = column_ < half ? column_ + half : column_ - half;

    Words x = {}, cos = {}, sin = {}, weight = {}, partner = {}, partner_weight = {};
    if (is_used) {
      read(heads, head, column_, x);
      if (has_weights) read(weights, 0, column_, weight);
      if (turns) read(call_.cos, 0, column_, cos), read(call_.sin, 0, column_, sin);
      if (turns && !interleaved) read(heads, head, partners, partner);
      if (turns && !interleaved && has_weights) read(weights, 0, partners, partner_weight);
    }
    float r = 1;
    if (call_.normalizes) {
      float squares = 0;
      FUSEWISE_UNROLL(i, kShare) squares = fma(element<kType>(x, i), element<kType>(x, i), squares);
      squares = warp_allreduce(squares, lanes_, Plus{});
      if (normalizes) r = Formula::factors<M>(&squares, 1.0F / float(call_.width), call_.norm);
    }
    if (!is_used) return;

    // Without a norm, the formula is the rotation alone.
    const RowOptions<float> options{
        .weight_offset = normalizes ? call_.norm.weight_offset : 0,
        .dtype = kType,
        .rounds_before_weight = normalizes && call_.norm.rounds_before_weight};
    float y[kShare];
    FUSEWISE_UNROLL(i, kShare) {
      const auto other = [&](const Words& own, const Words& across) {
        return interleaved ? element<kType>(own, i ^ 1) : element<kType>(across, i);
      };
      const bool is_first = interleaved ? i % 2 == 0 : column_ < half;
      const float inputs[] = {element<kType>(x, i),
                              element<kType>(cos, i),
                              element<kType>(sin, i),
                              has_weights ? element<kType>(weight, i) : 1,
                              other(x, partner),
                              has_weights ? other(weight, partner_weight) : 1,
                              turns ? (is_first ? -1.0F : 1.0F) : 0};
      Formula::outputs(Formula::hold<M>(inputs, options), r, options, y + i);
    }
    encode<kType, kShare>(y, x);
    memcpy(fresh[team_] + column_ * kSize / 16, x, sizeof(Words));
    if (has_token && !is_query && first_query_ % call_.group == 0) {
      char* const slot = cached(is_value ? call_.values : call_.keys, position_);
      store_words<sizeof(Words)>(slot + column_ * kSize, x);
    }
  }

  // Out of line, since few models have it.
  static __device__ __noinline__ float capped(float score, float softcap) {
    return softcap * M::tanh(score / softcap);
  }

  FUSEWISE_INLINE void attend(int first, int end, const float (*queries)[kShare], const char* key,
                              const char* value, Running* running) const {
    Words keys[kKeys] = {}, values[kKeys] = {};
    bool counts[kKeys] = {};
    FUSEWISE_UNROLL(k, kKeys) {
      const int position = position_of(first, k);
      if (position >= end || !has_column()) continue;
      load(position == position_ ? key : cached(call_.keys, position), keys[k]);
      load(position == position_ ? value : cached(call_.values, position), values[k]);
      counts[k] = call_.visible[sequence() * call_.positions + position];
    }
    FUSEWISE_UNROLL(q, kQueries) {
      float scores[kKeys] = {}, top = running[q].top;
      FUSEWISE_UNROLL(k, kKeys) {
        FUSEWISE_UNROLL(i, kShare)
          scores[k] = fma(queries[q][i], element<kType>(keys[k], i), scores[k]);
      }
#pragma unroll 1
      for (int distance = 1; distance < lanes_; distance *= 2) {
        FUSEWISE_UNROLL(k, kKeys) scores[k] += __shfl_xor_sync(kWholeWarp, scores[k], distance);
      }
      FUSEWISE_UNROLL(k, kKeys) {
        scores[k] *= call_.scale;
        if (call_.softcap != 0) scores[k] = capped(scores[k], call_.softcap);
        if (counts[k]) top = fmaxf(top, scores[k]);
      }
      running[q].raise(top);
      FUSEWISE_UNROLL(k, kKeys) {
        const float weight = counts[k] ? M::exp_factor(scores[k] - top) : 0;
        running[q].sum += weight;
        FUSEWISE_UNROLL(i, kShare) {
          running[q].values[i] = fma(weight, element<kType>(values[k], i), running[q].values[i]);
        }
      }
    }
  }

  // A partial result is its weighted values, then its top and its sum.
  FUSEWISE_INLINE int partial_size() const { return call_.width + 2; }

  // Joins the teams of each warp, and leaves their result in shared memory.
  FUSEWISE_INLINE void hand_over(Running* running) const {
#pragma unroll 1
    for (int distance = lanes_; distance < kWarp; distance *= 2) {
      const auto other = [&](float x) { return __shfl_xor_sync(kWholeWarp, x, distance); };
      FUSEWISE_UNROLL(q, kQueries) {
        running[q].raise(fmaxf(running[q].top, other(running[q].top)));
        running[q].sum += other(running[q].sum);
        FUSEWISE_UNROLL(i, kShare) running[q].values[i] += other(running[q].values[i]);
      }
    }
    if (lane_index() >= lanes_ || !has_column()) return;
    FUSEWISE_UNROLL(q, kQueries) {
      float* const partial = shared_ + (q * kAttentionWarps + warp_index()) * partial_size();
      FUSEWISE_UNROLL(i, kShare) partial[column_ + i] = running[q].values[i];
      if (column_ == 0)
        partial[call_.width] = running[q].top, partial[call_.width + 1] = running[q].sum;
    }
  }

  // Joins `count` partial results of each query, which lie `stride` of them apart. Calls
  // body(query head, column, the three numbers).
  FUSEWISE_INLINE void merge(const volatile float* partials, int count, int stride,
                             auto body) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < queries_ * call_.width; at += kAttentionThreads) {
      const int q = at / call_.width, column = at % call_.width;
      const volatile float* const own = partials + q * stride * partial_size();
      float top = -FLT_MAX, sum = 0, value = 0;
#pragma unroll 8
      for (int n = 0; n < count; ++n) top = fmaxf(top, own[n * partial_size() + call_.width]);
#pragma unroll 8
      for (int n = 0; n < count; ++n) {
        const volatile float* const partial = own + n * partial_size();
        const float factor = M::exp_factor(partial[call_.width] - top);
        sum = fma(factor, partial[call_.width + 1], sum);
        value = fma(factor, partial[column], value);
      }
      body(head_of(q), column, value, top, sum);
    }
  }

  FUSEWISE_INLINE int64_t head_of(int q) const {
    return int64_t{sequence()} * call_.kv_heads * call_.group + first_query_ + q;
  }

  FUSEWISE_INLINE void join(int splits) const {
    const auto store = [&](int64_t head, int column, float value, float, float sum) {
      const float y = value / sum;
      store_pack<kType, 1>(call_.result + (head * call_.width + column) * kSize, &y);
    };
    if (splits == 1) return merge(shared_, kAttentionWarps, kAttentionWarps, store);
    merge(shared_, kAttentionWarps, kAttentionWarps,
          [&](int64_t head, int column, float value, float top, float sum) {
            float* const partial =
                call_.partials + (head * call_.splits + blockIdx.z) * partial_size();
            partial[column] = value;
            if (column == 0) partial[call_.width] = top, partial[call_.width + 1] = sum;
          });
    __threadfence();
    __syncthreads();
    // The count wraps round to 0 at the last block.
    const bool is_last = threadIdx.x == 0 &&
                         atomicInc(call_.finished + head_of(0), splits - 1) == unsigned(splits - 1);
    if (__syncthreads_or(is_last) == 0) return;
    __threadfence();
    merge(call_.partials + head_of(0) * call_.splits * partial_size(), splits, call_.splits, store);
  }

  const DecodeAttention& call_;
  int lanes_;
  float* shared_;
  int kv_head_, first_query_, queries_, column_, team_, teams_;
  int64_t head_bytes_;  // Where its head starts in the cache.
  int position_, lap_;  // `lap_` is the position that lies in slot 0.
};

template <DType kType, int kQueries>
__global__ void __launch_bounds__(kAttentionThreads, 2)
    attention_kernel(const __grid_constant__ AttentionArguments args) {
  extern __shared__ float partials[];
  AttentionThread<kType, kQueries> thread(args, partials);
  wait_for_inputs(args.launch_dependents);
  thread.run();
}

template <DType kType>
const void* attention_kernel_for(int queries) {
  const auto kernel = queries == 1   ? attention_kernel<kType, 1>
                      : queries == 2 ? attention_kernel<kType, 2>
                                     : attention_kernel<kType, 4>;
  return reinterpret_cast<const void*>(kernel);
}

int64_t blocks_of_a_sequence(const DecodeAttention& call) {
  return call.kv_heads * ceil_div(call.group, queries_of_a_block(call));
}

}  // namespace

int attention_splits(const DecodeAttention& call) {
  const int64_t wanted =
      ceil_div(2 * multiprocessors(), call.sequences * blocks_of_a_sequence(call));
  return int(std::min(
      {wanted, ceil_div(call.slots, tuning::kFewestKeysOfABlock), tuning::kMostAttentionSplits}));
}

void launch_decode_attention(const DecodeAttention& call, Stream stream) {
  const int queries = queries_of_a_block(call);
  const size_t shared_bytes = sizeof(float) * queries * kAttentionWarps * (call.width + 2);
  const Grid grid{call.sequences, blocks_of_a_sequence(call), kAttentionThreads, shared_bytes,
                  call.splits};
  const AttentionArguments args{call, power_of_two_covering(call.width / kShare, kWarp),
                                grid.launches_dependents()};
  const DType dtype = call.dtype;
  const auto kernel_for = dtype == DType::BFloat16  ? attention_kernel_for<DType::BFloat16>
                          : dtype == DType::Float16 ? attention_kernel_for<DType::Float16>
                                                    : attention_kernel_for<DType::Float32>;
  launch(kernel_for(queries), grid, &args, stream);
}

}  // namespace fusewise::cuda
