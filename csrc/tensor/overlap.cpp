#include "tensor/overlap.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace fusewise::ops {
namespace {

// Decides whether some sum of strides, each taken from 0 to `most` times, falls into a range.
class StrideSums {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    const auto place = std::find_if(terms_.begin(), terms_.end(),
                                    [&](const Term& term) { return term.stride <= stride; });
    if (place != terms_.end() && place->stride == stride) {
      place->most += most;
    } else {
      terms_.insert(place, {stride, most});
    }
  }

  bool reach(int64_t low, int64_t high, size_t first = 0) {
    if (high < 0) return false;
    if (low <= 0) return true;
    if (first == terms_.size()) return false;
    const auto [stride, most] = terms_[first];
    int64_t rest = 0;
    int64_t divisor = stride;
    for (size_t t = first + 1; t < terms_.size(); ++t) {
      rest += terms_[t].stride * terms_[t].most;
      divisor = std::gcd(divisor, terms_[t].stride);
    }
    if (high / divisor * divisor < low) return false;
    const int64_t fewest = std::max<int64_t>(low - rest + stride - 1, 0) / stride;
    for (int64_t times = fewest; times <= std::min(most, high / stride); ++times) {
      if (--steps_left_ < 0 || reach(low - times * stride, high - times * stride, first + 1)) {
        return true;
      }
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride;
    int64_t most;
  };
  std::vector<Term> terms_;  // Largest stride first.
  int64_t steps_left_ = int64_t{1} << 22;
};

// From the first element to the last, in bytes.
int64_t span_of(const Footprint& tensor) {
  int64_t span = 0;
  for (size_t d = 0; d < tensor.sizes.size(); ++d) {
    span += (tensor.sizes[d] - 1) * tensor.strides[d];
  }
  return span * tensor.element_bytes;
}

}  // namespace

bool overlaps_itself(const Footprint& tensor) {
  // Two indices that meet differ first in some dimension, and by any amount in the later ones.
  for (size_t first = 0; first < tensor.sizes.size(); ++first) {
    if (tensor.sizes[first] == 1) continue;
    StrideSums sums;
    sums.add(tensor.strides[first], tensor.sizes[first] - 2);
    int64_t target = -tensor.strides[first];
    for (size_t d = first + 1; d < tensor.sizes.size(); ++d) {
      sums.add(tensor.strides[d], 2 * (tensor.sizes[d] - 1));
      target += tensor.strides[d] * (tensor.sizes[d] - 1);
    }
    if (sums.reach(target, target)) return true;
  }
  return false;
}

bool overlap(const Footprint& a, const Footprint& b) {
  // Walking up from a's first element and down from b's last must cover the distance between them.
  const int64_t distance = int64_t(b.address - a.address) + span_of(b);
  const int64_t low = distance - a.element_bytes + 1;
  const int64_t high = distance + b.element_bytes - 1;
  if (high < 0 || low > span_of(a) + span_of(b)) return false;
  StrideSums sums;
  for (const Footprint* tensor : {&a, &b}) {
    for (size_t d = 0; d < tensor->sizes.size(); ++d) {
      sums.add(tensor->strides[d] * tensor->element_bytes, tensor->sizes[d] - 1);
    }
  }
  return sums.reach(low, high);
}

bool coincide(const Footprint& a, const Footprint& b) {
  if (a.address != b.address || a.element_bytes != b.element_bytes ||
      !std::ranges::equal(a.sizes, b.sizes)) {
    return false;
  }
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.sizes[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

}  // namespace fusewise::ops
