// The declarations of the elementwise ops.
#include "call/checks.h"
#include "math/elementwise/table.h"
#include "ops/elementwise/map_op.h"

namespace fusewise::ops {
namespace {

using Inputs = std::vector<OperandInfo>;

Settings preset(ActivationRow row) { return activation_settings(int(row)); }
Settings preset(ArithmeticRow row) { return {.row = int(row), .options = {}}; }

struct MapOpEntry {
  std::string name;
  Inputs inputs;
  std::string options;  // As in a schema, with the `*`. out_dtype follows them.
  Settings preset;
  std::string parameter = "beta";  // The option that sets the formula's parameter.
  std::string overload = {};
  bool has_round_steps = false;
};

void add_map_op(Ops& ops, Family family, const MapOpEntry& entry) {
  Declaration declaration{.name = entry.name,
                          .inputs = entry.inputs,
                          .options = entry.options + ", ScalarType? out_dtype=None",
                          .results = {kOut},
                          .reduction = kNoReduction,
                          .has_out = true,
                          .has_gate = family == Family::Gated,
                          .overload = entry.overload};
  if (entry.has_round_steps) declaration.options += ", bool round_steps=False";
  ops.push_back(
      std::make_unique<MapOp>(std::move(declaration), family, entry.preset, entry.parameter));
}

constexpr const char* kApproximate = "str approximate=\"none\"";

void add_unary(Ops& ops) {
  const auto add = [&](const MapOpEntry& entry) { add_map_op(ops, Family::Unary, entry); };
  for (int row = 0; row < int(std::size(kActivations)); ++row) {
    const auto& [name, functor, uses, keyword, value] = kActivations[row];
    if ((uses & kOp) == 0) continue;
    // A default must read as a float, so 1 is written 1.000000.
    const std::string parameter =
        *keyword == '\0' ? "" : c10::str("float ", keyword, "=", std::to_string(value), ", ");
    add({name, {operands::kX}, parameter + "*", activation_settings(row), keyword});
  }
  const Settings gelu = preset(ActivationRow::gelu);
  const Inputs biased{operands::kX, operands::kBias};
  add({"gelu", {operands::kX}, c10::str(kApproximate, ", *"), gelu});
  add({.name = "bias_act",
       .inputs = biased,
       .options = "*, str act=\"gelu\", float beta=1.0, int dim=-1",
       .preset = gelu,
       .has_round_steps = true});
  add({"bias_gelu", biased, c10::str("*, ", kApproximate), gelu});
  add({"bias_swish", biased, "*, float beta=1.0", preset(ActivationRow::swish)});
}

// The shorthands are ops of their own, because every argument costs time to parse.
void add_gated(Ops& ops) {
  const auto add = [&](const MapOpEntry& entry) { add_map_op(ops, Family::Gated, entry); };
  const Inputs pair{operands::kGate, operands::kUp};
  const Inputs biased{operands::kGate, operands::kUp, optional(operands::kBias)};
  add({.name = "gated_act",
       .inputs = biased,
       .options = "*, str act=\"silu\", float beta=1.0, bool interleaved=False, bool swap=False, "
                  "int dim=-1, float? limit=None, bool limit_after=False, float offset=0.0",
       .preset = preset(ActivationRow::silu),
       .has_round_steps = true});
  add({"swiglu", pair, "*", preset(ActivationRow::silu)});
  add({"reglu", pair, "*", preset(ActivationRow::relu)});
  add({"geglu", pair, c10::str("*, ", kApproximate), preset(ActivationRow::gelu)});
  Settings oai = preset(ActivationRow::swish);
  oai.options.offset = 1;
  oai.interleaved = true;
  add({"swiglu_oai", biased, "*, float alpha=1.702, float? limit=7.0, bool? interleaved=None", oai,
       "alpha"});
}

void add_arithmetic(Ops& ops) {
  const auto add = [&](const MapOpEntry& entry) { add_map_op(ops, Family::Arithmetic, entry); };
  const auto tensor = [](const char* name) { return OperandInfo{name, Role::Broadcast}; };
  const auto number = [](const char* name) {
    return OperandInfo{name, Role::Broadcast, Kind::Number};
  };
  const auto add_binary = [&](const char* name, ArithmeticRow row, bool takes_numbers) {
    add({name, {tensor("a"), tensor("b")}, "*", preset(row)});
    if (!takes_numbers) return;
    add({name, {tensor("a"), number("b")}, "*", preset(row), "", "Scalar"});
    add({name, {number("a"), tensor("b")}, "*", preset(row), "", "Scalar_Tensor"});
  };
  add_binary("add", ArithmeticRow::add, true);
  add_binary("sub", ArithmeticRow::sub, true);
  add_binary("mul", ArithmeticRow::mul, true);
  add_binary("div", ArithmeticRow::div, true);
  add_binary("maximum", ArithmeticRow::maximum, false);
  add_binary("minimum", ArithmeticRow::minimum, false);
  add({"add3", {tensor("a"), tensor("b"), tensor("c")}, "*", preset(ArithmeticRow::add3)});
  const Inputs three{tensor("input"), tensor("tensor1"), tensor("tensor2")};
  add({"addcmul", three, "*, float value=1.0", preset(ArithmeticRow::addcmul), "value"});
}

class BiasedSigmoid final : public MapOp {
 public:
  BiasedSigmoid()
      : MapOp({.name = "biased_sigmoid",
               .inputs = {operands::kX, operands::kBias},
               .options = "",
               .results = {{"p", Role::Data}, {"score", Role::Data}},
               .reduction = kNoReduction},
              Family::Arithmetic, preset(ArithmeticRow::biased_sigmoid), "") {}

 private:
  // 16-bit scores would change which experts win.
  [[nodiscard]] ScalarType usual_dtype(const Call& call) const override {
    return compute_dtype(*call.tensor(0));
  }
};

}  // namespace

void add_map_ops(Ops& ops) {
  add_unary(ops);
  add_gated(ops);
  add_arithmetic(ops);
  ops.push_back(std::make_unique<BiasedSigmoid>());
}

}  // namespace fusewise::ops
