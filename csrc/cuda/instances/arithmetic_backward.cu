#include "cuda/map.cuh"

namespace fusewise::cuda {
template const Kernels& kernels_of<Family::Arithmetic, Direction::Backward>(int);
}
