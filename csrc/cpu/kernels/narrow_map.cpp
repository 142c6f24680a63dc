// Maps whose rows are too short for vectors. A tile of many rows runs as one long row: an operand
// that does not lie so in memory is copied to a buffer and back, through a table of its offsets.
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/block.h"
#include "cpu/engine.h"
#include "cpu/simd/isa.h"

namespace fusewise::cpu {
namespace {

template <class Word, bool kToBuffer>
void copy_words(char* buffer, char* data, const int64_t* offsets, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    char* const places[2] = {data + offsets[i], buffer + i * sizeof(Word)};
    std::memcpy(places[kToBuffer], places[!kToBuffer], sizeof(Word));
  }
}

// One register of any processor. A buffer has this much room after its end.
constexpr int64_t kSpreadBytes = 16;

// Of an input with one value for each row. What a row writes too much, the next one overwrites.
template <class Word>
void spread_words(char* buffer, const char* data, const int64_t* offsets, int64_t count,
                  int64_t width) {
  for (int64_t first = 0; first < count; first += width) {
    std::array<Word, kSpreadBytes / sizeof(Word)> copies;
    std::memcpy(copies.data(), data + offsets[first], sizeof(Word));
    copies.fill(copies[0]);
    for (int64_t i = first; i < first + width; i += copies.size()) {
      std::memcpy(buffer + i * sizeof(Word), copies.data(), kSpreadBytes);
    }
  }
}

// A tile has all of the plan's dimensions below `split_`, and `part_` indices of that one.
class Tiles {
 public:
  explicit Tiles(const Plan& plan) : plan_(plan) {
    while (split_ + 1 < plan.rank && inner_ * plan.dim[split_].size <= tuning::kNarrowMapTile) {
      inner_ *= plan.dim[split_++].size;
    }
    part_ = std::min(plan.dim[split_].size, tuning::kNarrowMapTile / inner_);
    for (int s = 0; s < slot::kCount; ++s) {
      if (plan.has(s) && !is_flat(s)) offsets_[s] = offsets_of(s);
    }
  }

  [[nodiscard]] int64_t count() const {
    return plan_.elements() / inner_ / plan_.dim[split_].size * parts();
  }

  void run(MapKernel kernel, int64_t begin, int64_t end) const {
    std::unique_ptr<char[]> buffers[slot::kCount];
    const char* buffered[slot::kCount] = {};  // Where the whole tile that is in a buffer starts.
    Block block;
    block.rows = 1;
    block.options = plan_.options;
    for (int64_t tile = begin; tile < end; ++tile) {
      char* starts[slot::kCount];
      block.columns = locate(tile, starts);
      for (int s = 0; s < slot::kCount; ++s) {
        BlockOperand& operand = block.operand[s];
        operand = {plan_.operand[s], plan_.dim[0].stride[s]};
        operand.data = starts[s];
        if (offsets_[s].empty()) continue;
        operand.stride = size_of(operand.dtype);
        const int64_t bytes = int64_t(offsets_[s].size()) * operand.stride + kSpreadBytes;
        if (!buffers[s]) buffers[s].reset(new char[bytes]);
        operand.data = buffers[s].get();
        // A broadcast input, such as a bias, is the same for many tiles.
        if (s >= slot::kOutput || buffered[s] == starts[s]) continue;
        copy<true>(s, operand.data, starts[s], block.columns);
        buffered[s] = block.columns == inner_ * part_ ? starts[s] : nullptr;
      }
      kernel(block);
      for (int s = slot::kOutput; s < slot::kCount; ++s) {
        if (!offsets_[s].empty()) copy<false>(s, buffers[s].get(), starts[s], block.columns);
      }
    }
  }

 private:
  [[nodiscard]] int64_t parts() const { return ceil_div(plan_.dim[split_].size, part_); }

  // Whether a tile's elements are evenly spaced: dense, or all the same one.
  [[nodiscard]] bool is_flat(int s) const {
    int64_t stride = plan_.dim[0].stride[s] == 0 ? 0 : size_of(plan_.operand[s].dtype);
    for (int d = 0; d <= split_; stride *= plan_.dim[d++].size) {
      if (plan_.dim[d].stride[s] != stride) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<int64_t> offsets_of(int s) const {
    std::vector<int64_t> offsets(inner_ * part_);
    int64_t known = 1;
    for (int d = 0; d <= split_; ++d) {
      const int64_t end = known * (d < split_ ? plan_.dim[d].size : part_);
      for (int64_t i = known; i < end; ++i)
        offsets[i] = offsets[i - known] + plan_.dim[d].stride[s];
      known = end;
    }
    return offsets;
  }

  // Finds where each operand's share of a tile starts, and returns how many elements it has.
  int64_t locate(int64_t tile, char** starts) const {
    const int64_t first = tile % parts() * part_;
    tile /= parts();
    for (int s = 0; s < slot::kCount; ++s) {
      starts[s] = plan_.operand[s].data + first * plan_.dim[split_].stride[s];
    }
    for (int d = split_ + 1; d < plan_.rank; tile /= plan_.dim[d++].size) {
      const int64_t index = tile % plan_.dim[d].size;
      for (int s = 0; s < slot::kCount; ++s) starts[s] += index * plan_.dim[d].stride[s];
    }
    return inner_ * std::min(part_, plan_.dim[split_].size - first);
  }

  template <bool kToBuffer>
  void copy(int s, char* buffer, char* start, int64_t count) const {
    const int size = size_of(plan_.operand[s].dtype);
    if (kToBuffer && plan_.dim[0].stride[s] == 0 &&
        plan_.dim[0].size >= tuning::kShortestSpreadRow) {
      const auto spread = size == 2   ? spread_words<uint16_t>
                          : size == 4 ? spread_words<uint32_t>
                                      : spread_words<uint64_t>;
      return spread(buffer, start, offsets_[s].data(), count, plan_.dim[0].size);
    }
    const auto words = size == 2   ? copy_words<uint16_t, kToBuffer>
                       : size == 4 ? copy_words<uint32_t, kToBuffer>
                                   : copy_words<uint64_t, kToBuffer>;
    words(buffer, start, offsets_[s].data(), count);
  }

  const Plan& plan_;
  int split_ = 0;
  int64_t inner_ = 1;  // The elements for one index of the dimension `split_`.
  int64_t part_;
  std::vector<int64_t> offsets_[slot::kCount];  // Empty for an operand that needs no buffer.
};

}  // namespace

void run_narrow_map(const Plan& plan) {
  const MapKernel kernel =
      kernels_for(plan.precision).map(plan.formula, plan.direction, plan.precision);
  const Tiles tiles(plan);
  const int64_t grain = ceil_div(tuning::kThreadElements * tiles.count(), plan.elements());
  parallel_for(tiles.count(), grain,
               [&](int64_t begin, int64_t end) { tiles.run(kernel, begin, end); });
}

}  // namespace fusewise::cpu
