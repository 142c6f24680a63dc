// The schemas of the elementwise ops.
#include "dispatch/checks.h"
#include "math/table.h"
#include "ops/elementwise/map_op.h"

namespace fusewise::ops {
namespace {

Settings preset(ActivationRow row) { return activation_settings(int(row)); }
Settings preset(ArithmeticRow row) { return {.row = int(row), .options = {}}; }

struct Entry {
  std::string name;
  std::string positional;
  std::string keywords;  // Each followed by a comma.
  Settings preset;
  std::string parameter = "beta";
  std::string overload = {};
};

void add(Ops& ops, Family family, const Entry& entry) {
  const std::string parameters =
      entry.positional + ", *, " + entry.keywords + "ScalarType? out_dtype=None";
  Signature signature{entry.name, parameters, 1, {"out"}, entry.overload};
  ops.push_back(
      std::make_unique<MapOp>(std::move(signature), family, entry.preset, entry.parameter));
}

constexpr const char* kApproximate = "str approximate=\"none\"";

void add_unary(Ops& ops) {
  for (int row = 0; row < int(std::size(kActivations)); ++row) {
    const auto& [name, functor, uses, keyword, value] = kActivations[row];
    if ((uses & kOp) == 0) continue;
    // A default must read as a float, so 1 is written 1.000000.
    const std::string parameter =
        *keyword == '\0' ? "" : c10::str(", float ", keyword, "=", std::to_string(value));
    add(ops, Family::Unary, {name, "Tensor x" + parameter, "", activation_settings(row), keyword});
  }
  const Settings gelu = preset(ActivationRow::gelu);
  const std::string biased = "Tensor x, Tensor bias";
  add(ops, Family::Unary, {"gelu", c10::str("Tensor x, ", kApproximate), "", gelu});
  add(ops, Family::Unary,
      {"bias_act", biased, "str act=\"gelu\", float beta=1.0, int dim=-1, ", gelu});
  add(ops, Family::Unary, {"bias_gelu", biased, c10::str(kApproximate, ", "), gelu});
  add(ops, Family::Unary, {"bias_swish", biased, "float beta=1.0, ", preset(ActivationRow::swish)});
}

// The shorthands are ops of their own, because every argument costs time to parse.
void add_gated(Ops& ops) {
  const std::string pair = "Tensor x, Tensor? up=None";
  const std::string biased = pair + ", Tensor? bias=None";
  add(ops, Family::Gated,
      {"gated_act", biased,
       "str act=\"silu\", float beta=1.0, bool interleaved=False, bool swap=False, int dim=-1, "
       "float? limit=None, bool limit_after=False, float offset=0.0, ",
       preset(ActivationRow::silu)});
  add(ops, Family::Gated, {"swiglu", pair, "", preset(ActivationRow::silu)});
  add(ops, Family::Gated, {"reglu", pair, "", preset(ActivationRow::relu)});
  add(ops, Family::Gated,
      {"geglu", pair, c10::str(kApproximate, ", "), preset(ActivationRow::gelu)});
  Settings oai = preset(ActivationRow::swish);
  oai.options.offset = 1;
  oai.interleaved = true;
  add(ops, Family::Gated,
      {"swiglu_oai", biased, "float alpha=1.702, float? limit=7.0, bool? interleaved=None, ", oai,
       "alpha"});
}

void add_arithmetic(Ops& ops) {
  using enum ArithmeticRow;
  const auto add_binary = [&](const char* name, ArithmeticRow row, bool takes_numbers) {
    ops::add(ops, Family::Arithmetic, {name, "Tensor a, Tensor b", "", preset(row)});
    if (!takes_numbers) return;
    ops::add(ops, Family::Arithmetic, {name, "Tensor a, Scalar b", "", preset(row), "", "Scalar"});
    ops::add(ops, Family::Arithmetic,
             {name, "Scalar a, Tensor b", "", preset(row), "", "Scalar_Tensor"});
  };
  add_binary("add", add, true);
  add_binary("sub", sub, true);
  add_binary("mul", mul, true);
  add_binary("div", div, true);
  add_binary("maximum", maximum, false);
  add_binary("minimum", minimum, false);
  ops::add(ops, Family::Arithmetic,
           {"addcmul", "Tensor input, Tensor tensor1, Tensor tensor2", "float value=1.0, ",
            preset(addcmul), "value"});
}

class BiasedSigmoid final : public MapOp {
 public:
  BiasedSigmoid()
      : MapOp({"biased_sigmoid", "Tensor x, Tensor bias", 2}, Family::Arithmetic,
              preset(ArithmeticRow::biased_sigmoid), "") {}

  [[nodiscard]] MapCall parse(const Call& call) const override {
    check_rank(call, 0, 1);
    check_vector(call, 1, call.tensor(0)->sym_size(-1), "column of x");
    return MapOp::parse(call);
  }

 private:
  // 16-bit scores would change which experts win.
  [[nodiscard]] ScalarType usual_dtype(const MapCall& map) const override {
    float_input(map.call, 1);
    return c10::promoteTypes(float_input(map.call, 0)->scalar_type(), at::kFloat);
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
