// The quantising pipelines: a load stage, a map kernel and a store stage, a few rows at a time.
#include <memory>

#include "cpu/blocks.h"
#include "cpu/simd/isa.h"

namespace fusewise::cpu {
namespace {

template <class S>
class Pipeline {
 public:
  Pipeline(const QuantPlan& plan, const Block& block)
      : plan_(plan),
        kernels_(kernels_for(plan.precision)),
        formula_(kernels_.map(plan.formula, Direction::Forward, plan.precision)),
        dequantises_(plan.operand[slot::kInput].dtype == DType::Int32),
        columns_(block.columns),
        rows_(std::min(block.rows, ceil_div(tuning::kStagedElements, block.columns))),
        buffer_(new S[(dequantises_ ? 3 : 1) * rows_ * columns_]) {}

  void run(Block block) const {
    for (int64_t left = block.rows; left > 0; left -= rows_) {
      block.rows = std::min(rows_, left);
      run_staged(block);
      for (BlockOperand& operand : block.operand) operand.data += block.rows * operand.row_stride;
    }
  }

 private:
  // An elementwise stage runs down the columns of narrow rows, where it fills its vectors.
  [[nodiscard]] Block oriented(const Block& block) const {
    return columns_ <= tuning::kNarrowRow && block.rows > columns_ ? transposed(block) : block;
  }

  void run_staged(const Block& block) const {
    Block map = block;
    if (dequantises_) dequantise(block, map);
    map.operand[slot::kOutput] = operand_on(buffer_.get(), columns_);
    formula_(oriented(map));
    Block store = block;
    store.operand[slot::kInput] = map.operand[slot::kOutput];
    kernels_.quantise(store, plan_);
  }

  // Into the buffer, laid out as the input is, and points the map at it.
  void dequantise(const Block& block, Block& map) const {
    S* const into = buffer_.get() + rows_ * columns_;
    const bool paired = block.pairing != Pairing::None;
    const int leader = block.pairing == Pairing::Swapped ? 1 : 0;
    for (int n = 0; n < (plan_.formula.family == Family::Gated ? 2 : 1); ++n) {
      Block load = block;
      load.operand[slot::kInput] = block.operand[slot::kInput + n];
      load.operand[slot::kColumnScale] = block.operand[slot::kColumnScale + n];
      BlockOperand& input = map.operand[slot::kInput + n];
      if (paired) {
        load.columns *= 2;
        load.operand[slot::kInput].stride /= 2;
        load.operand[slot::kColumnScale].stride /= 2;
        input = load.operand[slot::kOutput] =
            operand_on(into + (n == leader ? 0 : 1), load.columns);
        input.stride *= 2;
      } else {
        input = load.operand[slot::kOutput] = operand_on(into + n * rows_ * columns_, columns_);
      }
      if (!paired || n == leader) kernels_.dequantise(oriented(load));
    }
  }

  const QuantPlan& plan_;
  const Kernels& kernels_;
  MapKernel formula_;
  bool dequantises_;
  int64_t columns_;
  int64_t rows_;
  std::unique_ptr<S[]> buffer_;
};

}  // namespace

void run_quantise(const QuantPlan& plan) {
  const auto run = [&](const Block& block) {
    plan.precision == Precision::Double ? Pipeline<double>(plan, block).run(block)
                                        : Pipeline<float>(plan, block).run(block);
  };
  Blocks::Shape shape = Blocks::whole_rows(plan);
  if (plan.scaling == Scaling::Given && shape.columns > tuning::kStagedElements) {
    shape = {tuning::kStagedElements,
             std::max(shape.rows, tuning::kBlockElements / tuning::kStagedElements)};
  }
  if (!has_transposed(plan) || shape.columns <= tuning::kNarrowRow) {
    return Blocks(plan, shape, plan.pairing()).for_each([&](const Block& block, int64_t) {
      run(block);
    });
  }
  Blocks(plan, shape).for_each([&](Block block, int64_t) {
    // The scales have a shape of their own, and stay where they are.
    const BlockOperand scale = std::exchange(block.operand[slot::kScale], {});
    const DenseCopies copies(block, /*written=*/1U << slot::kOutput);
    Block dense = copies.block();
    dense.operand[slot::kScale] = scale;
    run(dense);
    copies.write_back();
  });
}

}  // namespace fusewise::cpu
