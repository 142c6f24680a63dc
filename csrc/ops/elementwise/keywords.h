// The keywords that choose and configure an activation or a gate.
#pragma once

#include "call/op.h"
#include "math/common/options.h"

namespace fusewise::ops {

struct Settings {
  int row = 0;  // Of the formula's table.
  Options<double> options;
  bool interleaved = false;
  bool swap = false;
};

// The settings of an activation by itself.
Settings activation_settings(int row);

class Keywords {
 public:
  // `preset` holds for every keyword that the op lacks. `parameter` names the one that sets the
  // formula's parameter.
  Keywords(const Op& op, Settings preset, std::string_view parameter);

  // Checks the keywords, also against each other.
  [[nodiscard]] Settings read(const Call& call, Family family, bool packed) const;

 private:
  void read_activation(const Call& call, Family family, Settings& settings) const;
  void read_gate(const Call& call, bool packed, Settings& settings) const;
  void read_rounding(const Call& call, Options<double>& options) const;
  void refuse_gate(const Call& call) const;

  Settings preset_;
  int act_;
  int approximate_;
  int parameter_;
  int interleaved_;
  int swap_;
  int limit_;
  int limit_after_;
  int offset_;
  int round_steps_;
};

}  // namespace fusewise::ops
