// Cuts a plan into blocks and shares them among the threads.
#include "cpu/engine.h"

#include <algorithm>

#include "cpu/isa.h"

namespace fusewise::cpu {
namespace {

// Below this, waking another thread costs more than it saves.
constexpr int64_t kThreadElements = 32768;
constexpr int64_t kBlockElements = 16384;
// A block's sums stay in the first-level cache, and each adds few enough terms for float32.
constexpr int64_t kSumColumns = 4096;
constexpr int64_t kSumRows = 64;
// A row shorter than this wastes most of a vector.
constexpr int64_t kShortRow = 8;

// Blocks span two of the plan's dimensions, and one index of each of the others.
class Blocks {
 public:
  explicit Blocks(const Plan& plan) : plan_(plan), down_(plan.sum_dim > 0 ? plan.sum_dim : 1) {
    const bool sums = plan.sum_dim >= 0;
    if (!sums && plan.rank > 1 && plan.dim[0].size < kShortRow && plan.dim[1].size > plan.dim[0].size) {
      std::swap(across_, down_);
    }
    columns_ = std::min(plan.dim[across_].size, sums || across_ > 0 ? kSumColumns : kBlockElements);
    rows_ = plan.sum_dim > 0 ? kSumRows : kBlockElements / columns_;

    first_.options = plan.options;
    first_.pairing = across_ == 0 ? pairing_of(plan) : Pairing::None;
    first_.sums_rows = plan.sum_dim == 0;
    for (int s = 0; s < slot::kCount; ++s) {
      const int64_t row_stride = down_ < plan.rank ? plan.dim[down_].stride[s] : 0;
      first_.strip[s] = {plan.operand[s], plan.dim[across_].stride[s], row_stride};
    }
  }

  [[nodiscard]] int64_t count() const {
    int64_t blocks = 1;
    for (int d = 0; d < plan_.rank; ++d) blocks *= ceil_div(plan_.dim[d].size, extent(d));
    return blocks;
  }

  [[nodiscard]] Block at(int64_t index) const {
    Block block = first_;
    block.rows = 1;
    for (int d = 0; d < plan_.rank; ++d) {
      const Dim& dim = plan_.dim[d];
      const int64_t parts = ceil_div(dim.size, extent(d));
      const int64_t part = index % parts;
      const int64_t start = part * extent(d);
      index /= parts;
      if (d == across_) block.columns = std::min(columns_, dim.size - start);
      if (d == down_) block.rows = std::min(rows_, dim.size - start);
      for (int s = 0; s < slot::kCount; ++s) {
        block.strip[s].data += (d == plan_.sum_dim && s >= slot::kSum ? part : start) * dim.stride[s];
      }
    }
    return block;
  }

 private:
  [[nodiscard]] int64_t extent(int d) const {
    if (d == across_) return columns_;
    return d == down_ ? rows_ : 1;
  }

  const Plan& plan_;
  int across_ = 0;
  int down_;
  int64_t columns_;
  int64_t rows_;
  Block first_;
};

template <class Partial>
void add_slices(const Total& total) {
  constexpr int64_t kColumns = 256;
  const auto* partials = reinterpret_cast<const Partial*>(total.partials);
  const int64_t grain = ceil_div(kThreadElements, kColumns * total.slices);
  parallel_for(ceil_div(total.count, kColumns), grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kColumns; first < std::min(end * kColumns, total.count); first += kColumns) {
      const int64_t count = std::min(kColumns, total.count - first);
      double sums[kColumns] = {};
      for (int64_t s = 0; s < total.slices; ++s) {
        for (int64_t k = 0; k < count; ++k) sums[k] += partials[s * total.count + first + k];
      }
      baseline::store_doubles(total.result, first, sums, count);
    }
  });
}

class CpuEngine final : public Engine {
 public:
  void map(const Plan& plan, Stream) const override {
    const MapKernel kernel = kernels_for(plan.precision).map(plan.formula, plan.direction, plan.precision);
    const Blocks blocks(plan);
    const int64_t count = blocks.count();
    if (count == 1) return kernel(blocks.at(0));
    parallel_for(count, ceil_div(kThreadElements, plan.elements() / count), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) kernel(blocks.at(index));
    });
  }

  void choose_slices(Plan& plan, uint64_t candidates) const override {
    plan.sum_dim = pick_sum_dim(plan, candidates, kShortRow);
    plan.slices = ceil_div(plan.dim[plan.sum_dim].size, plan.sum_dim == 0 ? kSumColumns : kSumRows);
  }

  [[nodiscard]] bool stores_whole_sums() const override { return false; }

  void total(std::span<const Total> totals, Precision precision, Stream) const override {
    for (const Total& total : totals) {
      precision == Precision::Double ? add_slices<double>(total) : add_slices<float>(total);
    }
  }
};

}  // namespace

const Engine& engine() {
  static const CpuEngine instance;
  return instance;
}

}  // namespace fusewise::cpu
