#include "call/declaration.h"

namespace fusewise::ops {
namespace {

std::string parameter_of(const OperandInfo& input, bool with_default) {
  const std::string name = input.name;
  if (input.kind == Kind::Tensor) return "Tensor " + name;
  if (input.kind == Kind::Number) return "Scalar " + name;
  if (input.kind == Kind::Integer) return "int " + name;
  return "Tensor? " + name + (with_default ? "=None" : "");
}

}  // namespace

std::string Declaration::schema(bool with_outs) const {
  std::string parameters;
  const bool has_defaults =
      backward_of.empty() && (inputs.empty() || inputs.back().kind == Kind::Optional);
  for (const OperandInfo& input : inputs) {
    if (last_input_by_keyword && &input == &inputs.back()) parameters += ", *";
    parameters += (parameters.empty() ? "" : ", ") + parameter_of(input, has_defaults);
  }
  if (!options.empty()) parameters += ", " + options;

  if (with_outs) {
    if (options.find('*') == std::string::npos) parameters += ", *";
    for (size_t r = 0; r < results.size(); ++r) {
      // A backward op's result is named after an input.
      parameters += std::string(", Tensor(") + char('a' + r) + "!) " +
                    (backward_of.empty() ? results[r].name : "out");
    }
    // torch.compile cannot functionalise a custom op that returns its own argument.
    return name + "." + overload + (overload.empty() ? "" : "_") + "out(" + parameters + ") -> ()";
  }
  std::string returns = "Tensor";
  for (size_t r = 1; r < results.size(); ++r) returns += ", Tensor";
  if (results.size() > 1) returns = "(" + returns + ")";
  return name + (overload.empty() ? "" : ".") + overload + "(" + parameters + ") -> " + returns;
}

}  // namespace fusewise::ops
