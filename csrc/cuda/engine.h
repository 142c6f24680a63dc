#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace fusewise::cuda {

const Engine& engine();

// Of the build, such as "13.0" and {"sm_90"}.
std::string toolkit_version();
std::vector<std::string> architectures();

void launch_totals(std::span<const Total> totals, Precision precision, Stream stream);

}  // namespace fusewise::cuda
