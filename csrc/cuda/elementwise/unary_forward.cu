#include "cuda/elementwise/map.cuh"

namespace fusewise::cuda {
template const Kernels& kernels_of<Family::Unary, Direction::Forward>(int);
}
