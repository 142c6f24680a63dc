// The ops that work along the last dimension: one class, configured by a row of row_table.cpp.
#pragma once

#include "ops/rowwise/row_call.h"

namespace fusewise::ops {

struct RowFormulas {
  RowFormula forward;
  // Its inputs are the incoming gradients, and inputs or results of the op, by name. Its outputs
  // are the gradients of the inputs that they are named after.
  RowFormula backward;
};

struct RowOpEntry;
using MakeRowOp = std::unique_ptr<PublicOp>(const RowOpEntry& entry, const Ops& earlier);

// The op's inputs and results are those that its formula declares.
struct RowOpEntry {
  std::string name;
  std::string options;  // Keywords that RowKeywords knows, as in a schema.
  RowFormulas formulas;
  bool has_out = true;  // And an `out_dtype`, for the first result.
  // An option that chooses other formulas with the same operands.
  std::string flag = {};
  RowFormulas with_flag = {};
  // May switch a call that lacks some inputs to a leaner formula, forward and backward.
  void (*simplify)(RowCall& row, Tensors& outputs) = nullptr;
  // An earlier op, if this one is that op of its own early output, which is the sum of its data
  // inputs. It then shares that op's backward op.
  std::string after_adding = {};
  // A subclass, if the backward formula leaves out the gradient of an input.
  MakeRowOp* make = nullptr;
};

MakeRowOp make_gated_add_op;
MakeRowOp make_rotary_op;

// -1 if none has that name.
int index_named(std::span<const OperandInfo> operands, std::string_view name);

// The tensors that a formula reads, each once.
std::vector<OperandInfo> tensor_inputs(RowFormula formula);

// Checks a call of a row op, or of its backward op, and hands its inputs to a formula.
class RowParser {
 public:
  struct Parsed {
    RowCall row;
    Shape shape;
    ScalarType dtype;  // Of the data.
  };

  RowParser(const Op& op, const RowOpEntry& entry, RowFormula RowFormulas::* direction);

  [[nodiscard]] Parsed parse(const Call& call) const;

  // Fills those of the op's results that are defined.
  void run(Parsed parsed, const DeviceContext& context, const Order& order, Tensors results) const;

 private:
  RowFormula formula_;
  RowFormula with_flag_;
  int flag_;
  int interleaved_;
  int keep_;
  decltype(RowOpEntry::simplify) simplify_;
  RowKeywords keywords_;
  std::vector<int> positions_;  // Of the argument that feeds each of the formula's inputs.
};

class RowOp : public PublicOp {
 public:
  // `earlier` has the op that `after_adding` names.
  RowOp(const RowOpEntry& entry, const Ops& earlier);

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const final;
  // With `copies_to_fp8`, two more results follow: act_quant's of the first, as rows.
  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context,
                            bool copies_to_fp8) const;
  [[nodiscard]] Tensors decompose(const Call& call) const final;
  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override;
  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override;
  [[nodiscard]] std::vector<Op*> backward_ops() final;

 private:
  [[nodiscard]] ScalarType dtype_of_result(const Call& call, int r, ScalarType usual) const;
  void link_backward(bool has_all_gradients);

  RowParser parser_;
  int out_dtype_;
  std::unique_ptr<Op> own_backward_;
  const Op* backward_;
  int sum_result_ = -1;  // With `after_adding`: the result that is the sum.
  // What backward takes after the gradients: inputs, and from inputs() on results.
  std::vector<int> sources_;
  InputMask saves_ = 0;
  std::vector<int> gradient_of_;  // For each input, which result of backward is its gradient.
};

// `_NAME_backward(incoming gradients, what the formula reads, options, wanted)`.
std::unique_ptr<Op> make_row_backward(const Op& forward, const RowOpEntry& entry);

}  // namespace fusewise::ops
