// The kernel that runs a formula of math/rowwise/rows.h.
#pragma once

#include "cuda/common/precision.cuh"

#include <algorithm>

#include "cuda/common/row_fragment.cuh"
#include "cuda/dropout/keep.cuh"
#include "cuda/fp8/e4m3.cuh"
#include "cuda/rowwise/partners.cuh"
#include "cuda/rowwise/row_config.h"
#include "math/rowwise/rows.h"

namespace fusewise::cuda {

// Where blocks share a long row (blockIdx.y), one launch finds the sums of each one's segment. In a
// second, each block adds those up, and writes its segment's outputs.
enum class Phase : uint8_t { WholeRows, SegmentSums, SegmentOutputs };

// The kernel's operands are the formula's inputs, and then its outputs.
template <class F>
struct RowArguments {
  RowWalk<math::RowTraits<F>::kOperands> walk;
  RowLaunchConfig config;
  bool accumulates;     // Column sums are added to what their slice holds.
  uint32_t rows_ahead;  // How far ahead to prefetch; UINT32_MAX for not at all.
  math::Centring<float> row32;
  math::Centring<double> row64;
  RowOptions<float> options32;
  RowOptions<double> options64;
  Phase phase;
  int64_t segment;     // In columns.
  char* segment_sums;  // By row, then segment, then sum.
  RotaryPairs pairs;
  unsigned sum_slots;
  uint32_t group_rows;  // blockIdx.z is a group of rows with column sums of its own.
  int64_t slice_elements;
  Fp8Copy fp8;
};

template <class F, class Traits = math::RowTraits<F>>
constexpr int kPrefetchedInputs = std::min(
    std::countr_one(Traits::kOwnData),
    tuning::prefetched_row_inputs(std::popcount(Traits::kOwnData), Traits::kColumnSums > 0));

template <class F, class Walk>
FUSEWISE_INLINE Draw draw_of(const Walk& walk) {
  return *reinterpret_cast<const Draw*>(walk.map.operand[math::RowTraits<F>::kDrawnInput].data);
}

// With kCopiesToFp8, a block has one row, and holds it.
template <class F, int kVariant, Length kLength, Partners kPartners, bool kCopiesToFp8>
class RowThread {
 public:
  FUSEWISE_INLINE explicit RowThread(const RowArguments<F>& args) : args_(args) {
    if (args.config.rows > 1) {
      thread_ = threadIdx.x & (args.config.lanes - 1);
      place_ = threadIdx.x >> (__ffs(args.config.lanes) - 1);
    } else {
      thread_ = threadIdx.x;
    }
    options_ = in_precision<kStorage>(args.options32, args.options64);
    if constexpr (is_fixed(kStorage)) options_.dtype = dtype_of(kStorage);
  }

  FUSEWISE_INLINE void run() {
    const uint32_t rows = kColumnSums > 0 ? args_.group_rows : args_.walk.map.offset_calc.count;
    const uint32_t group = kColumnSums > 0 ? blockIdx.z * rows : 0;
    uint32_t first = blockIdx.x * args_.config.rows;
    Start start(args_.walk, group + first + place_);
    wait_for_inputs(args_.walk.map, args_);
    while (true) {
      const uint32_t row = first + place_;
      if (row < rows && args_.rows_ahead < rows - row) prefetch_row(group + row + args_.rows_ahead);
      run_row(start, group + row, row < rows);
      first += gridDim.x * args_.config.rows;
      if (kColumnSums == 0 || first >= rows) break;
      start = Start(args_.walk, group + first + place_);
    }
    if constexpr (!kLong) flush_column_sums(Start(args_.walk, group), fragment_at(0));
  }

 private:
  static constexpr bool kLong = kLength == Length::Long;
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  using Traits = math::RowTraits<F>;
  static constexpr int kInputs = Traits::kInputs;
  static constexpr int kOutputs = Traits::kOutputs;
  static constexpr int kStored = Traits::kStored;
  static constexpr int kColumnSums = Traits::kColumnSums;
  static constexpr int kSums = F::kSums;
  using S = Scalar<kStorage>;
  using M = FullMath<kStorage>;
  using Fragment =
      RowFragment<Traits::kOperands, kWidth, kLength == Length::Tiny ? 1 : tuning::kRowShares>;
  static constexpr int kHeld = Fragment::kCount;
  using Start = RowStart<Traits::kOperands>;
  using Held = typename F::template Held<S>;
  using Data = Tile<kStorage, kWidth, Fragment::kPacks>;
  using PerColumn = Tile<any_dtype(kStorage), kWidth, Fragment::kPacks>;

  using Pairs = PairFinder<kPartners, Fragment>;

  static FUSEWISE_INLINE bool has(unsigned mask, int n) { return (mask >> n & 1) != 0; }
  static FUSEWISE_INLINE bool is_data_input(int n) { return has(Traits::kDataInputs, n); }

  // The input that is loaded for input n: itself, unless its partners lie in another's registers.
  static FUSEWISE_INLINE int source_of(int n) {
    return kPartners == Partners::Loaded ? n : int(Traits::kFirstNamesakes >> 4 * n & 0xf);
  }
  static FUSEWISE_INLINE bool is_loaded(int n) {
    return source_of(n) == n && !has(Traits::kSignInputs | Traits::kDrawnInputs, n);
  }

  FUSEWISE_INLINE const KernelOperand& operand(int p) const { return args_.walk.map.operand[p]; }

  FUSEWISE_INLINE Fragment fragment_at(int64_t first) const {
    return Fragment(args_.walk, first, thread_, args_.config.threads,
                    kLong ? kWarp : args_.config.lanes);
  }

  template <class Body>
  FUSEWISE_INLINE void for_each_fragment(Body body) const {
    if constexpr (kLong) {
      using Column = typename Fragment::Column;
      const auto end = Column(min((blockIdx.y + 1) * args_.segment, args_.walk.width));
#pragma unroll 1
      for (auto first = Column(blockIdx.y * args_.segment); first < end;
           first += tuning::kLongRowThreads * kHeld) {
        body(fragment_at(first));
      }
    } else {
      body(fragment_at(0));
    }
  }

  FUSEWISE_INLINE void run_row(const Start& start, uint32_t row, bool live) {
    Held held[kHeld];
    // Calls body(fragment) with `held` filled. Only a long row has to be loaded again.
    const auto pass = [&](auto body) {
      for_each_fragment([&](const Fragment& fragment) {
        if constexpr (kLong) load(start, row, fragment, held);
        body(fragment);
      });
    };
    if constexpr (!kLong) {
      load(start, row, fragment_at(0), held);
      if constexpr (Traits::kPartnerInputs != 0 && kPartners == Partners::Loaded) {
        // In place, another thread would overwrite this one's partners.
        args_.config.rows == 1 ? __syncthreads() : __syncwarp();
      }
      // An early output might be written over an input that is yet to be read.
      if constexpr (F::kEarlyOutput >= 0 && !F::kResumes) {
        if (live) emit_early(start, fragment_at(0), held);
      }
    }
    math::Centring<S> centring = in_precision<kStorage>(args_.row32, args_.row64);
    if constexpr (F::kCentres) {
      Shares<1> shares;
      pass([&](const Fragment& fragment) {
        shares.add(fragment, [&](int i, S* terms) { terms[0] = held[i].x; });
      });
      reduce(shares, &centring.mean);
      centring.mean *= centring.per_column;
    }
    S sums[Traits::kSumPlaces];
    if constexpr (kSums > 0) {
      Shares<kSums> shares;
      if (kLong && args_.phase == Phase::SegmentOutputs) {
        for (uint32_t segment = thread_; segment < gridDim.y; segment += tuning::kLongRowThreads) {
          FUSEWISE_UNROLL(s, kSums) shares.of[s][0] += sums_of(row, segment)[s];
        }
      } else {
        pass([&](const Fragment& fragment) {
          shares.add(fragment,
                     [&](int i, S* terms) { math::row_terms<F>(held[i], centring, terms); });
        });
      }
      reduce(shares, sums);
      if (kLong && args_.phase == Phase::SegmentSums) {
        FUSEWISE_UNROLL(s, kSums) {
          if (thread_ == 0) sums_of(row, blockIdx.y)[s] = sums[s];
        }
        return;
      }
    }
    const auto factors = math::row_factors<F, M>(sums, centring, options_);
    if (!live) return;
    if constexpr (F::kResumes && !kLong) {
      resume_and_emit(start, fragment_at(0), held, factors);
    } else {
      pass([&](const Fragment& fragment) { emit(start, fragment, held, factors); });
    }
    if constexpr (kCopiesToFp8) copy_to_fp8(start, fragment_at(0));
  }

  FUSEWISE_INLINE void load(const Start& start, [[maybe_unused]] uint32_t row,
                            const Fragment& fragment, Held* held) const {
    const Pairs pairs(args_.pairs, fragment);
    const auto packs_of = [&](int n) {
      return [&, n](int u) {
        if (has(Traits::kPartnerInputs, n)) return fragment.address_of(start, n, pairs.partner(u));
        if (has(Traits::kRotaryInputs, n)) return fragment.address_of(start, n, pairs.own(u));
        return fragment.address(start, n, u);
      };
    };
    Data data[kInputs];
    S in[kInputs][kHeld];
    FUSEWISE_UNROLL(n, kInputs) {
      if (n > 0 && has(Traits::kOwnData, n)) Data::prefetch_if_unaligned(operand(n), packs_of(n));
    }
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_loaded(n) && is_data_input(n)) data[n].fetch_or_zero(operand(n), packs_of(n));
    }
    // These come from cache while the data is still on its way.
    FUSEWISE_UNROLL(n, kInputs) {
      if (!is_loaded(n) || is_data_input(n)) continue;
      PerColumn::load(operand(n), packs_of(n), in[n], /*in_loop=*/kLong || kColumnSums > 0);
    }
    if constexpr (Traits::kDrawnInputs != 0) {
      const Draw draw = draw_of<F>(args_.walk);
      FUSEWISE_UNROLL(u, Fragment::kPacks) {
        const uint32_t first = row * uint32_t(args_.walk.width) + fragment.column(u);
        S* const keeps = in[Traits::kDrawnInput] + u * kWidth;
        FUSEWISE_UNROLL(i, kWidth) keeps[i] = 0;
        if (fragment.inside(u)) draw_keeps<kWidth>(draw, first, keeps);
      }
    }
    FUSEWISE_UNROLL(n, kInputs) {
      if (is_loaded(n) && is_data_input(n)) data[n].decode_or_zero(operand(n), in[n]);
    }
    FUSEWISE_UNROLL(i, kHeld) {
      S x[kInputs];
      FUSEWISE_UNROLL(n, kInputs) {
        if (has(Traits::kSignInputs, n)) {
          x[n] = pairs.sign(i);
        } else {
          x[n] =
              in[source_of(n)][has(Traits::kPartnerInputs, n) ? Pairs::register_of_partner(i) : i];
        }
      }
      held[i] = F::template hold<M>(x, options_);
    }
  }

  // A thread's part of kCount sums.
  template <int kCount>
  struct Shares {
    S of[kCount][kShare];

    FUSEWISE_INLINE Shares() {
      FUSEWISE_UNROLL(s, kCount) {
        FUSEWISE_UNROLL(i, kShare) of[s][i] = -0.0F;
      }
    }

    template <class Terms>
    FUSEWISE_INLINE void add(const Fragment& fragment, Terms terms_of) {
      FUSEWISE_UNROLL(i, kHeld) {
        S terms[kCount];
        terms_of(i, terms);
        if (fragment.inside(i / kWidth)) {
          FUSEWISE_UNROLL(s, kCount) of[s][i % kShare] += terms[s];
        }
      }
    }
  };

  FUSEWISE_INLINE S* sums_of(uint32_t row, uint32_t segment) const {
    return reinterpret_cast<S*>(args_.segment_sums) +
           (int64_t{row} * gridDim.y + segment) * F::kSums;
  }

  template <int kCount>
  FUSEWISE_INLINE void reduce(Shares<kCount>& shares, S* sums) {
    // Two sets, so that a warp may be a round ahead of the others.
    __shared__ S handed[2][kCount][kWarp];
    turn_ ^= 1;
    if (args_.config.rows == 1) {
      // With a constant number of lanes there are no branches, and the sums' shuffles overlap.
      FUSEWISE_UNROLL(s, kCount) sums[s] = chunk_sum<kWidth>(shares.of[s], kWarp);
      block_allreduce<kCount>(sums, handed[turn_], Plus{});
    } else {
      FUSEWISE_UNROLL(s, kCount) sums[s] = chunk_sum<kWidth>(shares.of[s], args_.config.lanes);
    }
  }

  template <class Factors>
  FUSEWISE_INLINE void emit(const Start& start, const Fragment& fragment, const Held* held,
                            const Factors& factors) {
    S out[kOutputs][kHeld];
    F::with_constant_flags(options_, [&](const RowOptions<S>& options) {
      FUSEWISE_UNROLL(i, kHeld) {
        S y[kOutputs];
        F::outputs(held[i], factors, options, y);
        FUSEWISE_UNROLL(m, kOutputs) out[m][i] = y[m];
      }
    });
    if constexpr (kCopiesToFp8) memcpy(first_output_, out[0], sizeof(out[0]));
    FUSEWISE_UNROLL(m, kStored) {
      const int p = kInputs + m;
      if (Traits::kOutputsMayBeAbsent && operand(p).form == Form::Absent) continue;
      if (kLong || m != F::kEarlyOutput) store(start, fragment, p, out[m]);
    }
    FUSEWISE_UNROLL(c, kColumnSums) {
      const int p = kInputs + kStored + c;
      FUSEWISE_UNROLL(i, kHeld) column_sums_[c][i] += out[kStored + c][i];
      if (has(Traits::kBroadcastOutputs, kStored + c) && !has(args_.sum_slots, p) &&
          operand(p).form != Form::Absent) {
        store<PerColumn>(start, fragment, p, out[kStored + c]);
      }
    }
    if constexpr (kLong) flush_column_sums(start, fragment);
  }

  // One share at a time, so that few registers are needed and more rows fit an SM.
  template <class Factors>
  FUSEWISE_INLINE void resume_and_emit(const Start& start, const Fragment& fragment,
                                       const Held* held, const Factors& factors) {
    constexpr int kPacks = Fragment::kPacksInShare;
    FUSEWISE_UNROLL(share, kHeld / kShare) {
      const auto packs_of = [&](int p) {
        return [&, p](int u) { return fragment.address(start, p, share * kPacks + u); };
      };
      Tile<any_dtype(kStorage), kWidth, kPacks> tiles[kInputs];
      S in[kInputs][kShare] = {};
      FUSEWISE_UNROLL(n, kInputs) {
        if (is_loaded(n) && !is_data_input(n)) tiles[n].fetch(operand(n), packs_of(n));
      }
      FUSEWISE_UNROLL(n, kInputs) {
        if (is_loaded(n) && !is_data_input(n)) tiles[n].decode(operand(n), in[n]);
      }
      S out[kOutputs][kShare];
      FUSEWISE_UNROLL(i, kShare) {
        S x[kInputs], y[kOutputs];
        FUSEWISE_UNROLL(n, kInputs) x[n] = in[n][i];
        F::outputs(F::resume(held[share * kShare + i].x, x, options_), factors, options_, y);
        FUSEWISE_UNROLL(m, kOutputs) out[m][i] = y[m];
      }
      if constexpr (kCopiesToFp8) memcpy(first_output_ + share * kShare, out[0], sizeof(out[0]));
      FUSEWISE_UNROLL(m, kOutputs) {
        Tile<kStorage, kWidth, kPacks>::store(
            operand(kInputs + m).dtype, packs_of(kInputs + m),
            [&](int u) { return fragment.inside(share * kPacks + u); }, out[m]);
      }
    }
  }

  FUSEWISE_INLINE void copy_to_fp8(const Start& start, const Fragment& fragment) const {
    const uint32_t first = start.offset[0][kInputs] / 2;
    with_dtype<kStorage>(operand(kInputs).dtype, [&]<DType kType>(Typed<kType>) {
      if constexpr (kBytesOf<kType> == 2) {
        uint32_t words[Fragment::kPacks][kWidth / 2];
        RowMaximum<kType> maximum;
        FUSEWISE_UNROLL(u, Fragment::kPacks) {
          encode<kType, kWidth>(first_output_ + u * kWidth, words[u]);
          if (fragment.inside(u)) maximum.template add<kWidth>(words[u]);
        }
        const auto found = maximum.scale();
        if (thread_ == 0) args_.fp8.scales[first / uint32_t(args_.walk.width)] = found.scale;
        FUSEWISE_UNROLL(u, Fragment::kPacks) {
          char* const to = args_.fp8.values + first + fragment.column(u);
          if (fragment.inside(u)) store_e4m3<kType, kWidth>(to, words[u], found.inverse);
        }
      }
    });
  }

  template <class Packs = Data>
  FUSEWISE_INLINE void store(const Start& start, const Fragment& fragment, int p,
                             const S* values) const {
    Packs::store(
        operand(p).dtype, [&](int u) { return fragment.address(start, p, u); },
        [&](int u) { return fragment.inside(u); }, values);
  }

  // Stores what needs no factors before the reduction, so that the two overlap.
  FUSEWISE_INLINE void emit_early(const Start& start, const Fragment& fragment,
                                  const Held* held) const {
    S out[kHeld];
    FUSEWISE_UNROLL(i, kHeld) out[i] = F::early_output(held[i]);
    store(start, fragment, kInputs + F::kEarlyOutput, out);
  }

  FUSEWISE_INLINE void prefetch_row(uint32_t row) const {
    if constexpr (is_fixed(kStorage) && !kLong && kPrefetchedInputs<F> > 0) {
      // Each thread asks for one 32-byte sector, which is as much as it holds.
      const uint32_t column = min(uint32_t(thread_ * kHeld), uint32_t(args_.walk.width) - 1);
      const Start start(args_.walk, row);
      FUSEWISE_UNROLL(n, kPrefetchedInputs<F>)
        prefetch(fragment_at(0).address_of(start, n, column));
      // The data would push cos and sin out of L2, and then every block would wait for them.
      FUSEWISE_UNROLL(n, kInputs) {
        if (has(Traits::kRotaryInputs, n) && is_loaded(n) && column < args_.pairs.columns) {
          prefetch(fragment_at(0).address_of(start, n, column));
        }
      }
    }
  }

  FUSEWISE_INLINE void flush_column_sums(const Start& start, const Fragment& fragment) {
    FUSEWISE_UNROLL(c, kColumnSums) {
      const int p = kInputs + kStored + c;
      if (has(args_.sum_slots, p)) flush(fragment, start.at(args_.walk, p, 0), column_sums_[c]);
    }
  }

  // Moves the thread's sums to its block's slice of its group's `partials`.
  FUSEWISE_INLINE void flush(const Fragment& fragment, char* partials,
                             S (&column_sums)[kHeld]) const {
    const RowLaunchConfig& config = args_.config;
    if (!kLong && config.rows > 1) {
      sum_lanes<tuning::kNarrowRowThreads>(column_sums, place_, config.rows, config.lanes);
    }
    S* const slice =
        reinterpret_cast<S*>(partials) + blockIdx.x * args_.slice_elements + fragment.first();
    constexpr DType kPartial = kStorage == Storage::Any64 ? DType::Float64 : DType::Float32;
    FUSEWISE_UNROLL(u, Fragment::kPacks) {
      if (place_ != 0 || !fragment.inside(u)) continue;
      S* const sums = column_sums + u * kWidth;
      if (args_.accumulates) {
        uint32_t words[kWidth * sizeof(S) / 4];
        load_words<sizeof(words)>(reinterpret_cast<const char*>(slice + fragment.column(u)), words);
        FUSEWISE_UNROLL(i, kWidth) sums[i] += element<kPartial>(words, i);
      }
      store_pack<kPartial, kWidth>(reinterpret_cast<char*>(slice + fragment.column(u)), sums);
    }
    FUSEWISE_UNROLL(i, kHeld) column_sums[i] = 0;
  }

  const RowArguments<F>& args_;
  int thread_;     // Within its row.
  int place_ = 0;  // Of its row, within the block.
  RowOptions<S> options_;
  int turn_ = 0;           // Which set of `handed` this round uses.
  S first_output_[kHeld];  // With kCopiesToFp8.
  S column_sums_[std::max(kColumnSums, 1)][kHeld] = {};
};

// How many threads an SM must hold, which limits the registers of each.
template <class F>
constexpr int resident_threads(Length length, int variant) {
  if (math::RowTraits<F>::kColumnSums > 0 && length == Length::Held) {
    return column_sum_threads<F>(is_fixed(kVariants[variant].storage));
  }
  if (F::kResumes && length == Length::Held && kVariants[variant].width == kWidestPack) {
    return tuning::resuming_row_threads(math::RowTraits<F>::kInputs);
  }
  return std::max<int>(tuning::kLongRowThreads, tuning::kLongestHeldRow / kMostHeld);
}

// The same as launch bounds, of which the first is at most a block's threads. 0 is no bound.
constexpr int bound_threads(int resident) { return resident > 1024 ? resident / 2 : resident; }
constexpr int bound_blocks([[maybe_unused]] int resident) {
#if __CUDA_ARCH__ == 750
  return 0;  // Its SMs hold no more than 1,024 threads.
#else
  return resident > 1024 ? 2 : 0;
#endif
}

template <class F, int kVariant, Length kLength, Partners kPartners, bool kCopiesToFp8 = false>
__global__ void __launch_bounds__(bound_threads(resident_threads<F>(kLength, kVariant)),
                                  bound_blocks(resident_threads<F>(kLength, kVariant)))
    row_kernel(const __grid_constant__ RowArguments<F> args) {
  RowThread<F, kVariant, kLength, kPartners, kCopiesToFp8>(args).run();
}

}  // namespace fusewise::cuda
