// Moves a thread's share of one operand between memory and registers.
//
//   Tile<Storage::BFloat16, 8, 2> tile;  // two packs of eight elements
//   tile.fetch(operand, address);           // for every operand first, so that the loads overlap
//   tile.decode(operand, values);
//
// `address(u)` is where pack u starts. The branches on an operand are the same for every thread.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/arguments.h"
#include "cuda/common/variant.h"
#include "math/common/inline.h"

namespace fusewise::cuda {

template <Storage kStorage>
using Scalar = std::conditional_t<kStorage == Storage::Any64, double, float>;

// Unrolled, with the index as a constant, so that arrays stay in registers.
#define FUSEWISE_UNROLL(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <int kBytes>
FUSEWISE_INLINE void load_words(const char* from, uint32_t* words) {
  if constexpr (kBytes == 1) {
    words[0] = *reinterpret_cast<const uint8_t*>(from);
  } else if constexpr (kBytes == 2) {
    words[0] = *reinterpret_cast<const uint16_t*>(from);
  } else if constexpr (kBytes == 4) {
    words[0] = *reinterpret_cast<const uint32_t*>(from);
  } else if constexpr (kBytes == 8) {
    const uint2 loaded = *reinterpret_cast<const uint2*>(from);
    words[0] = loaded.x, words[1] = loaded.y;
  } else {
    FUSEWISE_UNROLL(i, kBytes / 16) {
      const uint4 loaded = reinterpret_cast<const uint4*>(from)[i];
      words[4 * i] = loaded.x, words[4 * i + 1] = loaded.y;
      words[4 * i + 2] = loaded.z, words[4 * i + 3] = loaded.w;
    }
  }
}

// Loads sixteen bytes from any even address, without reading a byte outside them.
FUSEWISE_INLINE void load_unaligned(const char* from, uint32_t* words) {
  const auto skew = uint32_t(reinterpret_cast<uintptr_t>(from) & 2);
  const auto* middle = reinterpret_cast<const uint32_t*>(from + skew);
  const uint32_t a = middle[0], b = middle[1], c = middle[2];
  const uint32_t lone = *reinterpret_cast<const uint16_t*>(from + (skew != 0 ? 0 : 12));
  const uint32_t last = *reinterpret_cast<const uint16_t*>(from + 14);
  words[0] = __funnelshift_l(lone << 16, a, 8 * skew);
  words[1] = __funnelshift_l(a, b, 8 * skew);
  words[2] = __funnelshift_l(b, c, 8 * skew);
  words[3] = (skew != 0 ? c >> 16 : lone) | last << 16;
}

// Wide stores are written out, because the compiler may split an assignment.
template <int kBytes>
FUSEWISE_INLINE void store_words(char* to, const uint32_t* words) {
  if constexpr (kBytes == 1) {
    *reinterpret_cast<uint8_t*>(to) = uint8_t(words[0]);
  } else if constexpr (kBytes == 2) {
    *reinterpret_cast<uint16_t*>(to) = uint16_t(words[0]);
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<uint32_t*>(to) = words[0];
  } else if constexpr (kBytes == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
  } else {
    FUSEWISE_UNROLL(i, kBytes / 16) {
      const uint32_t* four = words + 4 * i;
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + 16 * i), "r"(four[0]),
                   "r"(four[1]), "r"(four[2]), "r"(four[3]));
    }
  }
}

template <DType kType>
constexpr int kBytesOf = size_of(kType);

template <DType kType>
FUSEWISE_INLINE auto element(const uint32_t* words, int i) {
  if constexpr (kType == DType::Float64) {
    return __hiloint2double(int(words[2 * i + 1]), int(words[2 * i]));
  } else if constexpr (kType == DType::Float32) {
    return __uint_as_float(words[i]);
  } else if constexpr (kType == DType::BFloat16) {
    return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
  } else {
    return __half2float(__ushort_as_half(uint16_t(words[i / 2] >> (i % 2 * 16))));
  }
}

// Two values, rounded to a 16-bit dtype.
template <DType kType>
FUSEWISE_INLINE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (kType == DType::BFloat16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, 4);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, 4);
  }
  return word;
}

template <DType kType, int kCount, class S>
FUSEWISE_INLINE void encode(const S* values, uint32_t* words) {
  if constexpr (kType == DType::Float64) {
    FUSEWISE_UNROLL(i, kCount) {
      words[2 * i] = __double2loint(values[i]), words[2 * i + 1] = __double2hiint(values[i]);
    }
  } else if constexpr (kType == DType::Float32) {
    FUSEWISE_UNROLL(i, kCount) words[i] = __float_as_uint(float(values[i]));
  } else {
    FUSEWISE_UNROLL(i, (kCount + 1) / 2) {
      const float low = float(values[2 * i]);
      const float high = kCount == 1 ? 0.0F : float(values[kCount == 1 ? 0 : 2 * i + 1]);
      words[i] = pack_pair<kType>(low, high);
    }
  }
}

template <DType kType, int kCount, class S>
FUSEWISE_INLINE void load_pack(const char* from, S* values) {
  constexpr int kBytes = kCount * kBytesOf<kType>;
  uint32_t words[(kBytes + 3) / 4];
  load_words<kBytes>(from, words);
  FUSEWISE_UNROLL(i, kCount) values[i] = element<kType>(words, i);
}

// To global memory.
template <DType kType, int kCount, class S>
FUSEWISE_INLINE void store_pack(char* to, const S* values) {
  constexpr int kBytes = kCount * kBytesOf<kType>;
  uint32_t words[(kBytes + 3) / 4];
  encode<kType, kCount>(values, words);
  store_words<kBytes>(to, words);
}

template <DType kType>
using Typed = std::integral_constant<DType, kType>;

// Calls body(Typed<dtype>{}), choosing among the dtypes that the storage allows.
template <Storage kStorage, class Body>
FUSEWISE_INLINE void with_dtype(DType dtype, Body body) {
  if constexpr (kStorage == Storage::BFloat16) {
    body(Typed<DType::BFloat16>{});
  } else if constexpr (kStorage == Storage::Float16) {
    body(Typed<DType::Float16>{});
  } else if (dtype == DType::Float32) {
    body(Typed<DType::Float32>{});
  } else if (dtype == DType::BFloat16) {
    body(Typed<DType::BFloat16>{});
  } else if (kStorage != Storage::Any64 || dtype == DType::Float16) {
    body(Typed<DType::Float16>{});
  } else if constexpr (kStorage == Storage::Any64) {
    body(Typed<DType::Float64>{});
  }
}

template <Storage kStorage>
FUSEWISE_INLINE Scalar<kStorage> load_one(const char* from, DType dtype) {
  Scalar<kStorage> value;
  with_dtype<kStorage>(dtype,
                       [&](auto type) { load_pack<decltype(type)::value, 1>(from, &value); });
  return value;
}

template <Storage kStorage, class S>
FUSEWISE_INLINE void store_one(char* to, DType dtype, S value) {
  with_dtype<kStorage>(dtype, [&](auto type) { store_pack<decltype(type)::value, 1>(to, &value); });
}

// For a kernel that loads in a loop: calls a later turn's data into the L2 cache, which keeps
// memory busy at no cost in registers.
FUSEWISE_INLINE void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FUSEWISE_INLINE uint32_t divide(uint32_t dividend, const IntDivider& divisor) {
  return (__umulhi(dividend, divisor.multiplier) + dividend) >> divisor.shift;
}

template <Storage kStorage, int kWidth, int kPacks, bool kKnownDense = false>
class Tile {
 public:
  using S = Scalar<kStorage>;

  // Inside a loop the words must start as zeros: one that some branch leaves unset would stay live,
  // and so keep its register, through the whole loop.
  FUSEWISE_INLINE Tile(bool in_loop = true) {
    if (in_loop) memset(words_, 0, sizeof(words_));
  }

  // An unaligned fetch waits for its data, so every operand should be on its way before the first.
  template <class Address>
  static FUSEWISE_INLINE void prefetch_if_unaligned(const KernelOperand& operand, Address address) {
    if (!is_unaligned(operand)) return;
    FUSEWISE_UNROLL(u, kPacks) prefetch(address(u));
  }

  template <class Address>
  FUSEWISE_INLINE void fetch(const KernelOperand& operand, Address address) {
    if (is_dense(operand)) {
      fetch_dense(operand, address);
    } else if (kWidth > 1 && operand.form == Form::Splat) {
      fetch_elements<1>(operand.dtype, address);
    }
  }

  FUSEWISE_INLINE void decode(const KernelOperand& operand, S* values) const {
    if (is_dense(operand)) {
      decode_elements<1>(operand.dtype, values);
    } else if (kWidth > 1 && operand.form == Form::Splat) {
      decode_elements<0>(operand.dtype, values);
    } else {
      FUSEWISE_UNROLL(i, kPacks * kWidth) {
        values[i] = kStorage == Storage::Any64 ? S(operand.constant64) : S(operand.constant32);
      }
    }
  }

  // The same for an operand that is -0 where absent. A broadcast value is spread at once, so that
  // decoding has no branch, and can wait until each value is needed.
  template <class Address>
  FUSEWISE_INLINE void fetch_or_zero(const KernelOperand& operand, Address address) {
    if (is_dense(operand)) return fetch_dense(operand, address);
    const bool narrow = is_fixed(kStorage) || size_of(operand.dtype) == 2;
    uint32_t word = 0x80000000;
    if (kWidth > 1 && operand.form == Form::Splat) {
      narrow ? load_words<2>(address(0), &word) : load_words<4>(address(0), &word);
    } else if (narrow) {
      word >>= 16;
    }
    if (narrow) word *= 0x10001;
    FUSEWISE_UNROLL(u, kPacks) {
      FUSEWISE_UNROLL(w, kWords) words_[u][w] = kStorage == Storage::Any64 ? 0 : word;
    }
  }
  FUSEWISE_INLINE void decode_or_zero(const KernelOperand& operand, S* values) const {
    decode_elements<1>(operand.dtype, values);
  }

  template <class Address>
  static FUSEWISE_INLINE void load(const KernelOperand& operand, Address address, S* values,
                                   bool in_loop = true) {
    Tile tile(in_loop);
    tile.fetch(operand, address);
    tile.decode(operand, values);
  }

  // `inside(u)` says whether pack u lies inside the tensor.
  template <class Address, class Inside>
  static FUSEWISE_INLINE void store(DType dtype, Address address, Inside inside, const S* values) {
    with_dtype<kStorage>(dtype, [&](auto type) {
      FUSEWISE_UNROLL(u, kPacks) {
        if (inside(u)) store_pack<decltype(type)::value, kWidth>(address(u), values + u * kWidth);
      }
    });
  }

 private:
  static constexpr bool kMayBeUnaligned = kWidth == kWidestPack && !kKnownDense;
  static constexpr int kWidest = is_fixed(kStorage) ? 2 : sizeof(S);

  static FUSEWISE_INLINE bool is_dense(const KernelOperand& operand) {
    return kKnownDense || __builtin_expect(operand.form >= Form::Dense, 1);
  }

  static FUSEWISE_INLINE bool is_unaligned(const KernelOperand& operand) {
    return kMayBeUnaligned && __builtin_expect(operand.form == Form::Unaligned, 0);
  }

  template <class Address>
  FUSEWISE_INLINE void fetch_dense(const KernelOperand& operand, Address address) {
    if (!is_unaligned(operand)) return fetch_elements<kWidth>(operand.dtype, address);
    if constexpr (kMayBeUnaligned) {
      FUSEWISE_UNROLL(u, kPacks) {
        if (is_fixed(kStorage) || operand.dtype != DType::Float32) {
          load_unaligned(address(u), words_[u]);
        } else {
          FUSEWISE_UNROLL(w, kWords) load_words<4>(address(u) + 4 * w, words_[u] + w);
        }
      }
    }
  }

  template <int kCount, class Address>
  FUSEWISE_INLINE void fetch_elements(DType dtype, Address address) {
    // Both 16-bit types load alike.
    const DType sized = dtype == DType::Float16 ? DType::BFloat16 : dtype;
    with_dtype<kStorage>(sized, [&](auto type) {
      FUSEWISE_UNROLL(u, kPacks) {
        load_words<kCount * kBytesOf<decltype(type)::value>>(address(u), words_[u]);
      }
    });
  }

  template <int kStep>
  FUSEWISE_INLINE void decode_elements(DType dtype, S* values) const {
    with_dtype<kStorage>(dtype, [&](auto type) {
      FUSEWISE_UNROLL(u, kPacks) {
        FUSEWISE_UNROLL(i, kWidth) {
          values[u * kWidth + i] = element<decltype(type)::value>(words_[u], i * kStep);
        }
      }
    });
  }

  static constexpr int kWords = (kWidth * kWidest + 3) / 4;
  uint32_t words_[kPacks][kWords];
};

// A per-column operand, such as a bias. It comes from cache, so unless it is only a few elements it
// is fetched just before it is needed.
template <Storage kStorage, int kWidth, int kPacks>
class VectorTile {
 public:
  static constexpr int kCount = kWidth * kPacks;
  static constexpr bool kEarly = kCount <= tuning::kEarlyVectorElements;

  template <class Address>
  FUSEWISE_INLINE void request(const KernelOperand& operand, Address address) {
    if constexpr (kEarly) tile_.fetch(operand, address);
  }

  template <class Address>
  FUSEWISE_INLINE void read(const KernelOperand& operand, Address address,
                            Scalar<kStorage>* values) {
    if constexpr (!kEarly) tile_.fetch(operand, address);
    tile_.decode(operand, values);
  }

 private:
  Tile<any_dtype(kStorage), kWidth, kPacks> tile_;
};

// Turns the flat indices index[u] into the byte offsets offset[u][operand]. It overwrites `index`.
template <class Calculator, int kOperands, int kPacks>
FUSEWISE_INLINE void locate(const Calculator& offset_calc, uint32_t (&index)[kPacks],
                            uint32_t (&offset)[kPacks][kOperands]) {
  FUSEWISE_UNROLL(u, kPacks) {
    FUSEWISE_UNROLL(p, kOperands) offset[u][p] = 0;
  }
  const auto peel = [&](const typename Calculator::Axis& axis) {
    FUSEWISE_UNROLL(u, kPacks) {
      const uint32_t outer = divide(index[u], axis.size);
      const uint32_t inner = index[u] - outer * axis.size.value;
      FUSEWISE_UNROLL(p, kOperands) offset[u][p] += inner * axis.stride[p];
      index[u] = outer;
    }
  };
  // Rows are the common case, and a fixed axis reads its numbers straight from the parameters.
  if (offset_calc.inner_axes > 0) {
    peel(offset_calc.axis[0]);
#pragma unroll 1
    for (int a = 1; a < offset_calc.inner_axes; ++a) peel(offset_calc.axis[a]);
  }
  FUSEWISE_UNROLL(u, kPacks) {
    FUSEWISE_UNROLL(p, kOperands) offset[u][p] += index[u] * offset_calc.outer_stride[p];
  }
}

}  // namespace fusewise::cuda
