// What a capture needs and torch does not offer.
#pragma once

#include "engine/engine.h"

namespace fusewise::cuda {

// Of the current device. torch would hand out one of a few, which another thread may be using.
Stream new_stream();

// Drops what the stream has captured, also after a failure, and begins an empty capture.
void restart_capture(Stream stream);

}  // namespace fusewise::cuda
