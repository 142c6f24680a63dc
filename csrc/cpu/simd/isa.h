// The choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/block.h"

namespace fusewise::cpu {

// Those that this processor runs, best first.
std::vector<std::string> available_isas();

// The best available, until use_isa() names another.
std::string isa_in_use();

// Throws std::invalid_argument for one that is not available.
void use_isa(const std::string& name);

const Kernels& kernels_for(Precision precision);

}  // namespace fusewise::cpu
