#pragma once

#include "engine/engine.h"

namespace fusewise::cuda {

const Engine& engine();

void launch_totals(std::span<const Total> totals, Precision precision, Stream stream);

}  // namespace fusewise::cuda
