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
  void run_staged(const Block& block) const {
    Block map = block;
    if (dequantises_) dequantise(block, map);
    map.operand[slot::kOutput] = operand_on(buffer_.get(), columns_);
    formula_(map);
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
      if (!paired || n == leader) kernels_.dequantise(load);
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
  const int64_t columns = plan.scaling == Scaling::Given
                              ? std::min(plan.dim[0].size, tuning::kStagedElements)
                              : plan.dim[0].size;
  Blocks(plan, {columns, ceil_div(tuning::kBlockElements, columns)}, plan.pairing())
      .for_each([&](const Block& block, int64_t) {
        plan.precision == Precision::Double ? Pipeline<double>(plan, block).run(block)
                                            : Pipeline<float>(plan, block).run(block);
      });
}

}  // namespace fusewise::cpu
