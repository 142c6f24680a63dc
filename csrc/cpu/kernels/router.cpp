// The routers and their backward. Vector kernels do the arithmetic; this picks and places the
// experts.
#include <functional>
#include <vector>

#include "cpu/blocks.h"
#include "cpu/simd/isa.h"
#include "math/elementwise/table.h"
#include "math/moe/ranking.h"
#include "math/rowwise/row_table.h"

namespace fusewise::cpu {
namespace {

// Takes one block of tokens.
template <class S>
class Router {
 public:
  Router(const RouterPlan& plan, const Block& block)
      : plan_(plan),
        block_(block),
        kernels_(kernels_for(plan.precision)),
        k_(plan.sizes.k),
        experts_(int(block.columns)) {}

  void forward() const {
    std::vector<S> p;
    std::vector<S> scores;
    const bool is_sigmoid = plan_.scoring == Scoring::Sigmoid;
    if (is_sigmoid) {
      p.resize(block_.rows * experts_);
      scores.resize(p.size());
      Block sigmoid = block_;
      sigmoid.operand[slot::kOutput] = operand_on(p.data(), experts_);
      sigmoid.operand[slot::kOutput + 1] = operand_on(scores.data(), experts_);
      run_map(ArithmeticRow::biased_sigmoid, sigmoid);
    } else {
      p = scores = widened(block_.operand[slot::kLogits], experts_);
    }
    std::vector<Key> keys(experts_ + plan_.sizes.groups);
    std::vector<int> best(experts_);
    for (int64_t row = 0; row < block_.rows; ++row) {
      for (int e = 0; e < experts_; ++e) {
        const S score = scores[row * experts_ + e];
        keys[e] = is_sigmoid ? Ranking::key_of(score) : Ranking::key_of_logit(score);
      }
      choose(keys.data(), best.data());
      for (int j = 0; j < k_; ++j) index(row, j) = best[j];
    }

    const BlockOperand all = operand_on(p.data(), experts_);
    const BlockOperand& weights = block_.operand[slot::kWeights];
    if (plan_.scoring == Scoring::SoftmaxOfAll) {
      subtract_top(p, experts_);
      run_rows(RowFormula::NormalizeExp, experts_, {all, all});
      return pick(weights, all);
    }
    std::vector<S> picked(block_.rows * k_);
    pick(operand_on(picked.data(), k_), all);
    const bool softmax = plan_.scoring == Scoring::SoftmaxOfChosen;
    if (softmax) subtract_top(picked, k_);
    run_rows(softmax ? RowFormula::NormalizeExp : RowFormula::NormalizeSum, k_,
             {operand_on(picked.data(), k_), weights});
  }

  void backward() const {
    const BlockOperand& logits = block_.operand[slot::kLogits];
    const BlockOperand& grad = block_.operand[slot::kWeights];
    const BlockOperand& gradient = block_.operand[slot::kLogitsGradient];
    if (plan_.scoring == Scoring::SoftmaxOfAll) {
      std::vector<S> shifted = widened(logits, experts_);
      subtract_top(shifted, experts_);
      std::vector<S> of_all(shifted.size());
      spread(operand_on(of_all.data(), experts_), operand_on(widened(grad, k_).data(), k_));
      return run_rows(
          RowFormula::NormalizeExpBackward, experts_,
          {operand_on(shifted.data(), experts_), operand_on(of_all.data(), experts_), gradient});
    }
    const int64_t size = size_of(logits.dtype);
    std::vector<double> room(block_.rows * k_);
    const BlockOperand picked{
        {reinterpret_cast<char*>(room.data()), logits.dtype}, size, k_ * size};
    pick(picked, logits);
    if (plan_.scoring == Scoring::Sigmoid) {
      run_rows(RowFormula::NormalizeSumBackward, k_, {picked, grad, picked});
    } else {
      std::vector<S> shifted = widened(picked, k_);
      subtract_top(shifted, k_);
      run_rows(RowFormula::NormalizeExpBackward, k_,
               {operand_on(shifted.data(), k_), grad, picked});
    }
    spread(gradient, picked);
  }

 private:
  using Ranking = math::Ranking<S>;
  using Key = typename Ranking::Key;

  static char* at(const BlockOperand& operand, int64_t row, int64_t column) {
    return operand.data + row * operand.row_stride + column * operand.stride;
  }

  [[nodiscard]] int64_t& index(int64_t row, int j) const {
    return *reinterpret_cast<int64_t*>(at(block_.operand[slot::kIndices], row, j));
  }

  [[nodiscard]] int64_t expert(int64_t row, int j) const {
    return std::clamp<int64_t>(index(row, j), 0, experts_ - 1);
  }

  // Copies the chosen experts' elements. The two operands have one dtype.
  void pick(const BlockOperand& chosen, const BlockOperand& all) const {
    for (int64_t row = 0; row < block_.rows; ++row) {
      for (int j = 0; j < k_; ++j) {
        std::memcpy(at(chosen, row, j), at(all, row, expert(row, j)), size_of(all.dtype));
      }
    }
  }

  // The other way, with zeros for the others.
  void spread(const BlockOperand& all, const BlockOperand& chosen) const {
    const size_t size = size_of(all.dtype);
    for (int64_t row = 0; row < block_.rows; ++row) {
      std::memset(at(all, row, 0), 0, experts_ * size);
      for (int j = 0; j < k_; ++j)
        std::memcpy(at(all, row, expert(row, j)), at(chosen, row, j), size);
    }
  }

  // Of the logits of all experts, or else of the chosen ones.
  void subtract_top(std::vector<S>& logits, int64_t columns) const {
    for (int64_t row = 0; row < block_.rows; ++row) {
      S* const values = logits.data() + row * columns;
      const S top = values[plan_.scoring == Scoring::SoftmaxOfAll ? expert(row, 0) : 0];
      for (int64_t c = 0; c < columns; ++c) values[c] -= top;
    }
  }

  // It adds 0, which also lets -0 tie with 0.
  [[nodiscard]] std::vector<S> widened(const BlockOperand& operand, int64_t columns) const {
    std::vector<S> values(block_.rows * columns);
    Block block = rows_of(columns, {operand});
    block.operand[slot::kOutput] = operand_on(values.data(), columns);
    run_map(ArithmeticRow::add, block);
    return values;
  }

  [[nodiscard]] Block rows_of(int64_t columns, std::initializer_list<BlockOperand> operands) const {
    Block block;
    std::ranges::copy(operands, block.operand);
    block.columns = columns;
    block.rows = block_.rows;
    return block;
  }

  void run_map(ArithmeticRow formula, const Block& block) const {
    kernels_.map({Family::Arithmetic, int(formula)}, Direction::Forward, plan_.precision)(block);
  }

  // `operands` are the formula's inputs and then its outputs.
  void run_rows(RowFormula formula, int64_t columns,
                std::initializer_list<BlockOperand> operands) const {
    kernels_.rows(formula)(rows_of(columns, operands), plan_.row_options);
  }

  // Writes the k best experts to `best`, which has room for all. `keys` has spare room at its end,
  // for a key for each group.
  void choose(Key* keys, int* best) const {
    const auto [k, groups, top_groups] = plan_.sizes;
    const int size = experts_ / groups;
    Key* const group_keys = keys + experts_;
    const bool drops = top_groups < groups;
    for (int group = 0; drops && group < groups; ++group) {
      typename Ranking::TwoBest two;
      for (int i = 0; i < size; ++i) two.add(keys[group * size + i]);
      group_keys[group] = two.group_key();
    }
    typename Ranking::Cutoff cutoff{0, groups};
    const bool many_groups = groups > tuning::kManyGroups;
    if (drops && many_groups) {
      cutoff = Ranking::cutoff(group_keys, groups, top_groups, 0, 1, std::identity{});
    }
    const bool sorts = k > tuning::kManyChosen;
    int found = 0;
    for (int group = 0; group < groups; ++group) {
      if (drops && !(many_groups ? cutoff.keeps(group_keys[group], group)
                                 : Ranking::stays(group_keys, groups, group, top_groups))) {
        continue;
      }
      for (int e = group * size; e < (group + 1) * size; ++e) {
        if (sorts) {
          best[found++] = e;
          continue;
        }
        if (found == k && keys[e] <= keys[best[k - 1]]) continue;
        int place = found < k ? found++ : k - 1;
        for (; place > 0 && keys[best[place - 1]] < keys[e]; --place) best[place] = best[place - 1];
        best[place] = e;
      }
    }
    if (!sorts) return;
    const auto is_better = [&](int a, int b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    };
    std::nth_element(best, best + k - 1, best + found, is_better);
    std::sort(best, best + k, is_better);
  }

  const RouterPlan& plan_;
  const Block& block_;
  const Kernels& kernels_;
  int k_;
  int experts_;
};

template <class S>
void route_block(const RouterPlan& plan, const Block& block) {
  const Router<S> router(plan, block);
  plan.direction == Direction::Forward ? router.forward() : router.backward();
}

}  // namespace

void run_router(const RouterPlan& plan) {
  const auto route = plan.precision == Precision::Double ? route_block<double> : route_block<float>;
  const Blocks blocks(
      plan, {plan.dim[0].size,
             ceil_div(tuning::kBlockElements / tuning::kRouterElementCost, plan.dim[0].size)});
  blocks.for_each([&](const Block& block, int64_t) { route(plan, block); },
                  tuning::kRouterElementCost);
}

}  // namespace fusewise::cpu
