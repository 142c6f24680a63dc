// Runs a row formula on whole tensors, as ATen ops that autograd can differentiate again.
#include "tensor/tensor_value.h"

#include "ops/rowwise/row_call.h"
#include "ops/rowwise/tensor_pairs.h"
#include "tensor/keep.h"

namespace fusewise::ops {
namespace {

// What the formula reads of each input.
std::vector<TensorValue> read_inputs(const RowCall& call) {
  const RowFormulaInfo formula = RowFormulaInfo::of(call.formula);
  const ScalarType dtype = compute_dtype(call.inputs);
  std::optional<TensorPairs> pairs;
  if (const c10::SymInt columns = call.paired_columns(); TORCH_GUARD_OR_TRUE(columns.sym_ne(0))) {
    pairs.emplace(call.inputs[0], columns, call.interleaved);
  }
  std::vector<TensorValue> values;
  for (size_t n = 0; n < formula.inputs.size(); ++n) {
    const OperandInfo& info = formula.inputs[n];
    const bool needs_pairs = info.rotary || info.reads == Reads::Partner;
    if (info.reads == Reads::PairSign && pairs) {
      values.emplace_back(pairs->sign(dtype));
    } else if (info.reads == Reads::Drawn) {
      values.emplace_back(keep_factors(call.inputs[n], call.inputs[0].sym_sizes(), dtype));
    } else if (!call.inputs[n].defined() || info.reads == Reads::Nothing ||
               (needs_pairs && !pairs)) {
      values.emplace_back(info.absent);
    } else if (const Tensor wide = call.inputs[n].to(dtype); needs_pairs) {
      values.emplace_back(info.reads == Reads::Own ? pairs->own(wide) : pairs->partner(wide));
    } else {
      values.emplace_back(wide);
    }
  }
  return values;
}

struct DecomposeRows {
  template <class F>
  static Tensors visit(const RowCall& call) {
    using Traits = math::RowTraits<F>;
    const std::vector<TensorValue> x = read_inputs(call);
    const Tensor like = x[0].tensor({});
    const auto sum_of = [&](const TensorValue& terms) {
      return TensorValue(terms.tensor(like).sum(-1, /*keepdim=*/true));
    };
    const auto held = F::template hold<TensorMath>(x.data(), call.options);
    const TensorValue width(like.new_full({}, call.width));
    math::Centring<TensorValue> row{TensorValue(0.0), width, inverse(width)};
    if constexpr (F::kCentres) row.mean = sum_of(held.x) * row.per_column;
    std::array<TensorValue, Traits::kSumPlaces> sums;
    math::row_terms<F>(held, row, sums.data());
    for (int s = 0; s < F::kSums; ++s) sums[s] = sum_of(sums[s]);

    std::array<TensorValue, Traits::kOutputs> y;
    F::outputs(held, math::row_factors<F, TensorMath>(sums.data(), row, call.options), call.options,
               y.data());
    Tensors outputs;
    for (const TensorValue& output : y) outputs.push_back(output.tensor(like));
    return outputs;
  }
};

}  // namespace

Tensors RowCall::decompose() const { return visit_row_formula<DecomposeRows>(formula, *this); }

}  // namespace fusewise::ops
