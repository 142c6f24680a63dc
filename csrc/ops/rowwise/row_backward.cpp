// The backward op of a row op, derived from what its backward formula declares.
#include "dispatch/backward_op.h"
#include "ops/rowwise/row_op.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

class RowBackward final : public Op {
 public:
  RowBackward(const Op& forward, const RowOpEntry& entry, const RowFormulaInfo& formula)
      : Op(backward_declaration(forward.declaration(), tensor_inputs(entry.formulas.backward),
                                entry.options, {formula.outputs.begin(), formula.outputs.end()})),
        parser_(*this, entry, &RowFormulas::backward) {
    for (const OperandInfo& output : formula.outputs) {
      TORCH_CHECK(position_of(output.name) >= 0, name(), " must read ", output.name,
                  " to give its gradient");
    }
  }

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    RowParser::Parsed parsed = parse(call);
    const auto rank = int64_t(parsed.shape.size());
    const Order order = result_order(call, rank);
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      if (const Tensor* input = wanted_input(call, r)) {
        gradients[r] =
            context.empty_gradient(*input, is_data(result(r).role) ? order : row_major(rank));
      }
    }
    parser_.run(std::move(parsed), context, order, gradients);
    return gradients;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensors wide = parse(call).row.decompose();
    Tensors gradients(results());
    for (int r = 0; r < results(); ++r) {
      if (const Tensor* input = wanted_input(call, r)) {
        gradients[r] = wide[r].sum_to_size_symint(input->sym_sizes()).to(input->scalar_type());
      }
    }
    return gradients;
  }

 private:
  [[nodiscard]] RowParser::Parsed parse(const Call& call) const {
    any_gradient(call);
    return parser_.parse(call);
  }

  RowParser parser_;
};

}  // namespace

std::unique_ptr<Op> make_row_backward(const Op& forward, const RowOpEntry& entry) {
  return std::make_unique<RowBackward>(forward, entry, RowFormulaInfo::of(entry.formulas.backward));
}

}  // namespace fusewise::ops
