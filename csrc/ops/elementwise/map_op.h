// The elementwise ops: one class, configured by a row of the op table.
#pragma once

#include "ops/elementwise/map_call.h"

namespace fusewise::ops {

// What the ops need to know of a formula; see math/elementwise/formulas.h.
struct FormulaFacts {
  int arity;
  const unsigned* reads;  // kReads
  unsigned passes;        // kPasses
  bool gradient_is_zero;

  static FormulaFacts of(FormulaId formula);

  // The formula's inputs that backward reads to compute the gradients in `output_mask`.
  [[nodiscard]] unsigned read_for(unsigned output_mask) const;
};

class MapOp : public PublicOp {
 public:
  MapOp(Declaration declaration, Family family, Settings preset, std::string_view parameter);

  [[nodiscard]] MapCall parse(const Call& call) const { return parser_.parse(call, family_); }

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override;
  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override;
  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override;
  [[nodiscard]] Tensors with_tangents(const Call& call,
                                      c10::function_ref<Tensors()> fused) const override;
  [[nodiscard]] std::vector<Op*> backward_ops() override;

 protected:
  // Where no out_dtype is given.
  [[nodiscard]] virtual ScalarType usual_dtype(const Call& call) const;

 private:
  Family family_;
  MapParser parser_;
  int out_dtype_;
  std::unique_ptr<Op> backward_;
};

// `_NAME_backward(incoming gradients, NAME's arguments, wanted)`, a gradient for each input.
std::unique_ptr<Op> make_map_backward(const MapOp& forward);

// From ATen ops; the gradients that are not wanted are undefined. `backward` calls the backward op.
Tensors decompose_gradients(const MapCall& map, const Call& backward);

// The tangent of a result, from those of the call's inputs.
Tensor decompose_tangent(const MapCall& primal, const Tensors& tangents, int result);

}  // namespace fusewise::ops
