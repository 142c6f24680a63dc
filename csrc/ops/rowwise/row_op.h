// The ops that work along the last dimension: one class, configured by a row of row_table.cpp.
#pragma once

#include "ops/rowwise/row_call.h"

namespace fusewise::ops {

// The op's inputs and results are those that its formula declares.
struct RowOpEntry {
  std::string name;
  std::string options;  // Keywords that RowKeywords knows, as in a schema.
  RowFormula forward;
  // Its inputs are the incoming gradients, and inputs or results of the op, by name. Its outputs
  // are the gradients of the inputs that they are named after.
  RowFormula backward;
  bool has_out = true;  // And an `out_dtype`, for the first result.
  // For calls whose last input is None: the same formula without it.
  std::optional<RowFormula> without_last = {};
  // An earlier op, if this one is that op of its own early output, which is the sum of its data
  // inputs. It then shares that op's backward op.
  std::string after_adding = {};
};

// Checks a call of a row op, or of its backward op, and hands its inputs to a formula.
class RowParser {
 public:
  struct Parsed {
    RowCall row;
    Shape shape;
    ScalarType dtype;  // Of the data.
  };

  RowParser(const Op& op, RowFormula formula);

  [[nodiscard]] Parsed parse(const Call& call) const;

 private:
  RowFormula formula_;
  RowKeywords keywords_;
  std::vector<int> positions_;  // Of the argument that feeds each of the formula's inputs.
};

class RowOp final : public PublicOp {
 public:
  // `earlier` has the op that `after_adding` names.
  RowOp(const RowOpEntry& entry, const Ops& earlier);

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override;
  [[nodiscard]] Tensors decompose(const Call& call) const override;
  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override;
  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override;
  [[nodiscard]] std::vector<Op*> backward_ops() override;

 private:
  [[nodiscard]] RowParser::Parsed parse(const Call& call) const;
  [[nodiscard]] ScalarType dtype_of_result(const Call& call, int r, ScalarType usual) const;
  void link_backward();

  RowParser parser_;
  std::optional<RowFormula> without_last_;
  int out_dtype_;
  std::unique_ptr<Op> own_backward_;
  const Op* backward_;
  int sum_result_ = -1;  // With `after_adding`: the result that is the sum.
  // What backward reads after the gradients: inputs, and from inputs() on results.
  std::vector<int> saved_;
  std::vector<int> gradient_of_;  // For each input, which result of backward is its gradient.
};

// `_NAME_backward(incoming gradients, what the formula reads, options, wanted)`.
std::unique_ptr<Op> make_row_backward(const Op& forward, const RowOpEntry& entry);

}  // namespace fusewise::ops
