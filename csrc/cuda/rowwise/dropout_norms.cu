#include "cuda/rowwise/row_launch.cuh"

namespace fusewise::cuda {
FUSEWISE_DROPOUT_NORM_FORMULAS(FUSEWISE_INSTANTIATE_ROW)
}  // namespace fusewise::cuda
