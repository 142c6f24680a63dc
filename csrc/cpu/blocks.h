// Cuts a plan into blocks, and shares them among the threads.
#pragma once

#include <algorithm>

#include "cpu/block.h"
#include "cpu/engine.h"
#include "cpu/transposed.h"

namespace fusewise::cpu {

// Blocks span the plan's innermost dimension and one more, and one index of each of the others.
class Blocks {
 public:
  struct Shape {
    int64_t columns;
    int64_t rows;
    int down = 1;
    bool may_join = false;  // Whether a thread may take neighbouring blocks as one.
  };

  static Shape whole_rows(const Plan& plan) {
    const int64_t width = plan.dim[0].size;
    const int64_t fewest = has_transposed(plan) ? std::min(tuning::kTransposedRows,
                                                           tuning::kTransposedElements / width)
                                                : 0;
    return {width, std::max(fewest, ceil_div(tuning::kBlockElements, width))};
  }

  Blocks(const Plan& plan, Shape shape, Pairing pairing = Pairing::None)
      : plan_(plan), shape_(shape) {
    first_.options = plan.options;
    first_.pairing = pairing;
    first_.sums_rows = plan.sum_dim == 0;
    for (int s = 0; s < slot::kCount; ++s) {
      const int64_t row_stride = shape.down < plan.rank ? plan.dim[shape.down].stride[s] : 0;
      first_.operand[s] = {plan.operand[s], plan.dim[0].stride[s], row_stride};
    }
  }

  [[nodiscard]] int64_t count() const {
    int64_t blocks = 1;
    for (int d = 0; d < plan_.rank; ++d) blocks *= parts_of(d);
    return blocks;
  }

  // Calls body(block, its index). `weight` is an element's cost, where an activation's is 1.
  template <class Body>
  void for_each(const Body& body, int64_t weight = 1) const {
    const int64_t blocks = count();
    if (blocks == 1) return body(at(0, 1), 0);
    parallel_for(blocks, ceil_div(tuning::kThreadElements, weight * plan_.elements() / blocks),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t index = begin; index < end;) {
                     const int64_t joined = std::min(end - index, joinable_from(index));
                     body(at(index, joined), index);
                     index += joined;
                   }
                 });
  }

 private:
  // Neighbours lie side by side where a row is cut, and else one below the other.
  [[nodiscard]] int joining_dim() const {
    return shape_.columns < plan_.dim[0].size || plan_.rank == 1 ? 0 : 1;
  }

  [[nodiscard]] int64_t joinable_from(int64_t index) const {
    if (!shape_.may_join) return 1;
    const int64_t parts = parts_of(joining_dim());
    return parts - index % parts;
  }

  [[nodiscard]] Block at(int64_t index, int64_t joined) const {
    Block block = first_;
    block.rows = 1;
    for (int d = 0; d < plan_.rank; ++d) {
      const Dim& dim = plan_.dim[d];
      const int64_t parts = parts_of(d);
      const int64_t part = index % parts;
      const int64_t start = part * extent(d);
      index /= parts;
      const int64_t size =
          std::min(extent(d) * (d == joining_dim() ? joined : 1), dim.size - start);
      if (d == 0) block.columns = size;
      if (d == shape_.down) block.rows = size;
      for (int s = 0; s < slot::kCount; ++s) {
        block.operand[s].data +=
            (d == plan_.sum_dim && s >= slot::kSum ? part : start) * dim.stride[s];
      }
    }
    return block;
  }

  [[nodiscard]] int64_t parts_of(int d) const { return ceil_div(plan_.dim[d].size, extent(d)); }

  [[nodiscard]] int64_t extent(int d) const {
    if (d == 0) return shape_.columns;
    return d == shape_.down ? shape_.rows : 1;
  }

  const Plan& plan_;
  Shape shape_;
  Block first_;
};

// Dense rows of `columns` working values in `buffer`, as an operand.
template <class S>
BlockOperand operand_on(S* buffer, int64_t columns) {
  const DType dtype = sizeof(S) == 8 ? DType::Float64 : DType::Float32;
  return {{reinterpret_cast<char*>(buffer), dtype}, sizeof(S), columns * int64_t{sizeof(S)}};
}

}  // namespace fusewise::cpu
