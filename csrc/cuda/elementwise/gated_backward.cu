#include "cuda/elementwise/map.cuh"

namespace fusewise::cuda {
template const Kernels& kernels_of<Family::Gated, Direction::Backward>(int);
}
