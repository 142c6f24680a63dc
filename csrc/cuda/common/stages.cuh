// The stages that a thread takes its packs through: load, add the biases, apply a formula, store.
#pragma once

#include "cuda/common/precision.cuh"

namespace fusewise::cuda {

// `address(operand, u)` is where pack u of an operand starts. With kFastPath, the inputs are dense
// and have no bias. After kColumnPacks packs the columns repeat, and so do the biases.
template <class Map, int kVariant, int kPacks, bool kFastPath = false, int kColumnPacks = kPacks>
struct Stages {
  static constexpr Storage kStorage = kVariants[kVariant].storage;
  static constexpr int kWidth = kVariants[kVariant].width;
  static constexpr bool kPaired = kVariants[kVariant].paired;
  static constexpr int kCount = kPacks * kWidth;
  static constexpr int kBiasOperand = Map::kInputs;
  static constexpr int kOutputOperand = kBiasOperand + Map::kBiased;
  static constexpr int kSumOperand = kOutputOperand + Map::kOutputs;
  static constexpr Storage kBiasStorage = any_dtype(kStorage);

  using S = Scalar<kStorage>;
  template <int kElements>
  using Input = Tile<kStorage, kElements, kPacks, kFastPath>;
  using Inputs = S[Map::kInputs][kCount];
  using Outputs = S[Map::kOutputs][kCount];

  template <class Arguments, class Address>
  static FUSEWISE_INLINE void evaluate(const Arguments& args, Address address, Outputs& out) {
    Inputs in;
    load(args, address, [](int, S*) {}, in);
    // As a constant in each branch, the flag costs the others nothing.
    Options<S> options = in_precision<kStorage>(args.options32, args.options64);
    const bool rounds_steps = Map::kBiased > 0 && !is_fixed(kStorage) && options.rounds_steps;
    options.rounds_steps = kStorage == Storage::Any64 && rounds_steps;
    Map::choose(args.activation, [&]<class Chosen>(Chosen) {
      using ShortMath = math::Approximate<float, typename Chosen::ShortPrecision>;
      if constexpr (kStorage == Storage::Any32) {
        if constexpr (Map::kBiased > 0) {
          if (__builtin_expect(rounds_steps, 0)) {
            Options<S> rounding = options;
            rounding.rounds_steps = true;
            return apply<Chosen, FullMath<kStorage>>(rounding, in, out);
          }
        }
        if constexpr (Chosen::kHasShort) {
          if (args.precision == Precision::Short) return apply<Chosen, ShortMath>(options, in, out);
        }
      }
      constexpr bool kShort = is_fixed(kStorage) && Chosen::kHasShort;
      apply<Chosen, std::conditional_t<kShort, ShortMath, FullMath<kStorage>>>(options, in, out);
    });
  }

  template <class Arguments, class Address, class Inside>
  static FUSEWISE_INLINE void store(const Arguments& args, Address address, Inside inside,
                                    const Outputs& out) {
    if constexpr (kPaired && Map::kBackward) {
      S pairs[2 * kCount];
      FUSEWISE_UNROLL(i, kCount) {
        pairs[2 * i] = args.swapped ? out[1][i] : out[0][i];
        pairs[2 * i + 1] = args.swapped ? out[0][i] : out[1][i];
      }
      store_operand<2 * kWidth>(args, kOutputOperand, address, inside, pairs);
    } else {
      FUSEWISE_UNROLL(m, Map::kOutputs) {
        store_operand<kWidth>(args, kOutputOperand + m, address, inside, out[m]);
      }
    }
  }

  // `before_bias(input, values)` may change what was loaded.
  template <class Arguments, class Address, class Hook>
  static FUSEWISE_INLINE void load(const Arguments& args, Address address, Hook before_bias,
                                   Inputs& in) {
    Input<2 * kWidth> pair;
    Input<kWidth> single[Map::kInputs];
    FUSEWISE_UNROLL(n, Map::kInputs) {
      if (n > 0)
        single[n].prefetch_if_unaligned(args.operand[n], [&](int u) { return address(n, u); });
    }
    if constexpr (kPaired) pair.fetch(args.operand[0], [&](int u) { return address(0, u); });
    FUSEWISE_UNROLL(n, Map::kInputs) {
      if (n >= kFirstSingle) single[n].fetch(args.operand[n], [&](int u) { return address(n, u); });
    }
    if (kFastPath || Map::kBiased == 0 || args.operand[kBiasOperand].form == Form::Absent) {
      decode<false>(args, address, before_bias, pair, single, in);
    } else {
      decode<true>(args, address, before_bias, pair, single, in);
    }
  }

  template <class Chosen, class M>
  static FUSEWISE_INLINE void apply(const Options<S>& options, const Inputs& in, Outputs& out) {
    FUSEWISE_UNROLL(i, kCount) {
      S x[Map::kInputs];
      S y[Map::kOutputs];
      FUSEWISE_UNROLL(n, Map::kInputs) x[n] = in[n][i];
      Chosen::template apply<M>(x, y, options);
      FUSEWISE_UNROLL(m, Map::kOutputs) out[m][i] = y[m];
    }
  }

 private:
  static constexpr int kFirstSingle = kPaired ? 2 : 0;

  template <bool kWithBias, class Arguments, class Address, class Hook>
  static FUSEWISE_INLINE void decode(const Arguments& args, Address address, Hook before_bias,
                                     const Input<2 * kWidth>& pair, const Input<kWidth>* single,
                                     Inputs& in) {
    constexpr int kBiasElements = kPaired ? 2 * kWidth : kWidth;
    using Bias = VectorTile<kStorage, kBiasElements, kColumnPacks>;
    constexpr int kBiases = !kWithBias ? 0 : (kPaired ? 1 : Map::kBiased);
    const auto bias_at = [&](int n) {
      return [&, n](int u) { return address(kBiasOperand + n, u); };
    };
    Bias biases[2];
    FUSEWISE_UNROLL(n, kBiases) biases[n].request(args.operand[kBiasOperand + n], bias_at(n));

    const auto decode_one = [&](int n, const auto& tile, S* values) {
      // The bias comes from cache while the input is still on its way.
      S bias[Bias::kCount];
      if (n < kBiases) biases[n].read(args.operand[kBiasOperand + n], bias_at(n), bias);
      tile.decode(args.operand[n], values);
      before_bias(n, values);
      if (n >= kBiases) return;
      FUSEWISE_UNROLL(i, kPacks * kBiasElements) values[i] += bias[i % Bias::kCount];
    };
    if constexpr (kPaired) {
      S pairs[2 * kCount];
      decode_one(0, pair, pairs);
      FUSEWISE_UNROLL(i, kCount) {
        in[0][i] = args.swapped ? pairs[2 * i + 1] : pairs[2 * i];
        in[1][i] = args.swapped ? pairs[2 * i] : pairs[2 * i + 1];
      }
    }
    FUSEWISE_UNROLL(n, Map::kInputs) {
      if (n >= kFirstSingle) decode_one(n, single[n], in[n]);
    }
  }

  template <int kElements, class Arguments, class Address, class Inside>
  static FUSEWISE_INLINE void store_operand(const Arguments& args, int operand, Address address,
                                            Inside inside, const S* values) {
    if (Map::kSums && args.operand[operand].form == Form::Absent) return;
    Tile<kStorage, kElements, kPacks>::store(
        args.operand[operand].dtype, [&](int u) { return address(operand, u); }, inside, values);
  }
};

}  // namespace fusewise::cuda
