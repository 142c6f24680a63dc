#include "ops/rowwise/fp8_norm.h"

#include "ops/quantise/quant_op.h"

namespace fusewise::ops {
namespace {

Declaration with_fp8_results(Declaration norm) {
  norm.name = "_" + norm.name + "_fp8";
  norm.results.insert(norm.results.end(), {operands::kQuantised, operands::kFoundScale});
  norm.results.end()[-2].name = "values";
  norm.has_out = false;
  return norm;
}

class Fp8Norm final : public PublicOp {
 public:
  explicit Fp8Norm(const RowOp& norm)
      : PublicOp(with_fp8_results(norm.declaration())), norm_(norm) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    return norm_.run({norm_, call.args}, context, /*copies_to_fp8=*/true);
  }

  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override {
    return norm_.saves({norm_, call.args}, output_mask);
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    const Tensors own(grads.begin(), grads.begin() + norm_.results());
    return norm_.gradients({norm_, call.args}, results, own, output_mask);
  }

 private:
  const RowOp& norm_;
};

}  // namespace

Fp8Results::Fp8Results(const DeviceContext& context, Tensor y) : y_(std::move(y)) {
  if (!y_.is_cuda() || !y_.is_contiguous() || y_.element_size() != 2 || y_.numel() == 0) return;
  const int64_t width = y_.size(-1), rows = y_.numel() / width;
  results_ = {context.empty({rows, width}, at::kFloat8_e4m3fn),
              context.empty({rows, 1}, at::kFloat)};
  copy_ = {static_cast<char*>(results_[0].mutable_data_ptr()),
           results_[1].mutable_data_ptr<float>()};
}

Fp8Copy* Fp8Results::for_engine() { return results_.empty() ? nullptr : &copy_; }

Tensors Fp8Results::finished() const {
  const bool is_written = !results_.empty() && copy_.rows_written == results_[1].numel();
  return is_written ? results_ : fp8_rows(y_);
}

std::unique_ptr<PublicOp> make_fp8_norm(const RowOp& norm) {
  return std::make_unique<Fp8Norm>(norm);
}

}  // namespace fusewise::ops
