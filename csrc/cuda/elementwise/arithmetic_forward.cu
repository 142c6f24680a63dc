#include "cuda/elementwise/map.cuh"

namespace fusewise::cuda {
template const Kernels& kernels_of<Family::Arithmetic, Direction::Forward>(int);
}
