#include "ops/elementwise/keywords.h"

#include <cmath>

#include "call/checks.h"
#include "math/elementwise/table.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

int find_act(const Call& call, std::string_view name) {
  for (int row = 0; row < int(std::size(kActivations)); ++row) {
    if ((kActivations[row].uses & kAct) != 0 && name == kActivations[row].name) return row;
  }
  std::string accepted;
  for (const ActivationEntry& entry : kActivations) {
    if ((entry.uses & kAct) != 0) {
      accepted += c10::str(accepted.empty() ? "'" : ", '", entry.name, "'");
    }
  }
  fail(call, "act is '", name, "', but must be one of ", accepted);
}

}  // namespace

Settings activation_settings(int row) {
  return {.row = row, .options = {.parameter = kActivations[row].parameter}};
}

Keywords::Keywords(const Op& op, Settings preset, std::string_view parameter)
    : preset_(preset),
      act_(op.position_of("act")),
      approximate_(op.position_of("approximate")),
      parameter_(op.position_of(parameter)),
      interleaved_(op.position_of("interleaved")),
      swap_(op.position_of("swap")),
      limit_(op.position_of("limit")),
      limit_after_(op.position_of("limit_after")),
      offset_(op.position_of("offset")),
      round_steps_(op.position_of("round_steps")) {}

Settings Keywords::read(const Call& call, Family family, bool packed) const {
  Settings settings = preset_;
  if (family == Family::Arithmetic) {
    settings.options.parameter = call.option(parameter_, 1.0);
    return settings;
  }
  read_activation(call, family, settings);
  family == Family::Gated ? read_gate(call, packed, settings) : refuse_gate(call);
  if (call.option(round_steps_, false)) read_rounding(call, settings.options);
  return settings;
}

void Keywords::read_activation(const Call& call, Family family, Settings& settings) const {
  if (approximate_ >= 0) {
    settings.row =
        int(choice(call, approximate_, {"none", "tanh"}) == 0 ? ActivationRow::gelu
                                                              : ActivationRow::gelu_tanh);
  }
  if (act_ >= 0 && !call.args[act_].isNone()) {
    settings.row = find_act(call, call.args[act_].toStringView());
  } else if (act_ >= 0 && family == Family::Gated) {
    fail(call, "act is None, but a gated unit needs one, such as 'silu' or 'identity'");
  }

  const ActivationEntry& entry = kActivations[settings.row];
  settings.options.parameter = entry.parameter;
  if (parameter_ < 0) return;
  const double parameter = call.args[parameter_].toDouble();
  const std::string& name = call.op.name_of(parameter_);
  if (*entry.keyword == '\0') {
    if (parameter == 1) return;
    fail(call, name, " is ", parameter, ", but has no effect with act='", entry.name,
         "'; it belongs to act='swish'");
  }
  if (settings.row == int(ActivationRow::swish) &&
      !(parameter > 0 && std::isnormal(float(parameter)))) {
    fail(call, name, " is ", parameter, ", but must be positive and finite in float32");
  }
  settings.options.parameter = parameter;
}

void Keywords::read_gate(const Call& call, bool packed, Settings& settings) const {
  settings.swap = call.option(swap_, false);
  settings.interleaved = call.option(interleaved_, packed && settings.interleaved);
  if (settings.interleaved && !packed) {
    fail(call, "interleaved is True, but has no effect with up; it is for a packed x");
  }

  Options<double>& options = settings.options;
  options.offset = call.option(offset_, options.offset);
  options.has_offset = options.offset != 0;
  const bool after = call.option(limit_after_, false);
  if (limit_ < 0 || call.args[limit_].isNone()) {
    if (after) fail(call, "limit_after is True, but has no effect without a limit");
    return;
  }
  options.limit = call.args[limit_].toDouble();
  if (!(options.limit > 0)) {
    fail(call, "limit is ", options.limit, ", but must be positive or None");
  }
  if (std::isfinite(options.limit)) options.limit_at = after ? Limit::After : Limit::Before;
}

void Keywords::read_rounding(const Call& call, Options<double>& options) const {
  const ScalarType dtype = promoted_dtype(call);
  if (c10::elementSize(dtype) != 2) return;  // Wider steps are rounded to their dtype anyway.
  options.rounds_steps = true;
  options.has_bias = call.tensor(call.op.first_input(Role::PerColumn)) != nullptr;
  options.step_dtype = engine_dtype(dtype);
  // A clamp is a step too, and rounding its limit rounds its result.
  const auto limit = float(options.limit);
  options.limit = dtype == at::kHalf ? float(c10::Half(limit)) : float(c10::BFloat16(limit));
}

void Keywords::refuse_gate(const Call& call) const {
  for (const int position : {interleaved_, swap_, limit_, limit_after_, offset_}) {
    if (position < 0 || call.args[position].isNone()) continue;
    if (position != limit_ && !call.args[position].toScalar().toBool()) continue;
    fail(call, call.op.name_of(position), " is ", call.args[position],
         ", but has no effect without gated=True or up");
  }
}

}  // namespace fusewise::ops
