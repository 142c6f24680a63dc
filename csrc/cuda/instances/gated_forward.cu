#include "cuda/map.cuh"

namespace fusewise::cuda {
template const Kernels& kernels_of<Family::Gated, Direction::Forward>(int);
}
