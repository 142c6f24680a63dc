// The kernel that runs a formula of math/planes/planes.h.
//
// A block takes 64 columns, and walks down a slice of the rows one square at a time. Each input
// goes through shared memory, in whichever direction its own memory is dense, and so may be
// transposed. A thread then has eight neighbouring columns. Sums run down the columns.
#pragma once

#include "cuda/common/precision.cuh"

#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/dropout/keep.cuh"
#include "engine/plane_plans.h"
#include "math/planes/plane_table.h"

namespace fusewise::cuda {

constexpr int kPlaneColumns = 64;
constexpr int kPlaneLanes = kPlaneColumns / kShare;  // That share a row.
constexpr int kPlaneThreads = 128;
constexpr int kPlaneStep = kPlaneThreads / kPlaneLanes;  // The rows that a block computes at once.

constexpr int plane_rows(bool is_double) { return is_double ? kPlaneStep : kPlaneColumns; }

struct PlaneOperand {
  enum Kind : uint8_t { Square, ByRow, ByColumn };  // ByColumn also for a constant.

  char* data;
  int64_t stride[3];  // Of columns, rows and samples.
  double constant;
  DType dtype;
  Kind kind;
  bool is_transposed;  // Whether it is denser down the columns than along the rows.
  bool has_packs;      // Whether it moves in aligned packs of eight that way.
  int place;           // Where its values start in shared memory.
};

struct PlaneArguments {
  PlaneOperand operand[slot::kCount];
  int64_t columns;
  int64_t rows;
  int64_t slice_length;
  IntDivider column_blocks;
  IntDivider slices;
  PlaneOptions<float> options32;
  PlaneOptions<double> options64;
  bool is_short;
  bool launch_dependents;
};

template <class F, Storage kStorage>
class PlaneThread {
 public:
  using S = Scalar<kStorage>;

  FUSEWISE_INLINE PlaneThread(const PlaneArguments& args, S* shared)
      : args_(args), shared_(shared) {
    const uint32_t strip = divide(blockIdx.x, args.column_blocks);
    column_ = int64_t{blockIdx.x - strip * args.column_blocks.value} * kPlaneColumns;
    sample_ = divide(strip, args.slices);
    slice_ = strip - sample_ * args.slices.value;
    columns_ = int(min(args.columns - column_, int64_t{kPlaneColumns}));
  }

  FUSEWISE_INLINE void run() {
    const int64_t begin = slice_ * args_.slice_length;
    const int64_t end = min(begin + args_.slice_length, args_.rows);
    wait_for_inputs(args_.launch_dependents);
    if constexpr (F::kDrawn >= 0) draw_ = *reinterpret_cast<const Draw*>(input(F::kDrawn).data);
    prefetch_squares(begin, end);
#pragma unroll 1
    for (row_ = begin; row_ < end; row_ += kRows) {
      rows_ = int(min(end - row_, int64_t{kRows}));
      prefetch_squares(row_ + kRows, end);
      stage_vectors(/*of_columns_too=*/row_ == begin);
#pragma unroll 1
      for (int n = 0; n < kInputs; ++n) {
        if (input(n).kind == PlaneOperand::Square) stage_square(input(n));
      }
      __syncthreads();
      if (row_ == begin) hold_columns();
#pragma unroll 1
      for (int row = team(); row < rows_ && own_column() < columns_; row += kPlaneStep) step(row);
      __syncthreads();
      if (kSums == 0 && !output().has_packs) unstage();
    }
    if constexpr (kSums > 0) store_sums();
  }

 private:
  static constexpr int kInputs = F::kInputs;
  static constexpr int kSums = F::kSums;
  static constexpr int kRows = plane_rows(kStorage == Storage::Any64);
  static constexpr int kPacks = kRows / kPlaneStep;

  struct alignas(16) Quad {
    S value[4];
  };

  static FUSEWISE_INLINE int team() { return threadIdx.x / kPlaneLanes; }
  static FUSEWISE_INLINE int own_column() { return threadIdx.x % kPlaneLanes * kShare; }

  // Within a square. This order keeps its writes in either direction and its reads clear of bank
  // conflicts.
  static FUSEWISE_INLINE int place_of(int row, int column) {
    const int quad = (column / 8 + (column & 4) * 2) ^ (row / 8);
    return row * kPlaneColumns + quad * 4 + column % 4;
  }

  FUSEWISE_INLINE const PlaneOperand& input(int n) const { return args_.operand[n]; }
  FUSEWISE_INLINE const PlaneOperand& output() const { return input(slot::kPlaneOutput); }

  FUSEWISE_INLINE char* corner(const PlaneOperand& of, int64_t row) const {
    return of.data + column_ * of.stride[0] + row * of.stride[1] + sample_ * of.stride[2];
  }

  FUSEWISE_INLINE Quad& quad(int start, int row, int half) const {
    return *reinterpret_cast<Quad*>(shared_ + start + place_of(row, own_column() + 4 * half));
  }
  FUSEWISE_INLINE void read(int start, int row, S* values) const {
    const Quad both[] = {quad(start, row, 0), quad(start, row, 1)};
    FUSEWISE_UNROLL(i, kShare) values[i] = both[i / 4].value[i % 4];
  }
  FUSEWISE_INLINE void write(int start, int row, const S* v) const {
    quad(start, row, 0) = {v[0], v[1], v[2], v[3]};
    quad(start, row, 1) = {v[4], v[5], v[6], v[7]};
  }

  // A square as the lines along which an operand is dense.
  struct Lines {
    int count, length;
    int64_t line_stride, element_stride;
  };
  FUSEWISE_INLINE Lines lines_of(const PlaneOperand& of, int rows) const {
    if (of.is_transposed) return {columns_, rows, of.stride[0], of.stride[1]};
    return {rows, columns_, of.stride[1], of.stride[0]};
  }

  // Two threads ask for a line, each for one half.
  FUSEWISE_INLINE void prefetch_squares(int64_t row, int64_t end) const {
    if (row >= end) return;
#pragma unroll 1
    for (int n = 0; n < kInputs; ++n) {
      if (input(n).kind != PlaneOperand::Square) continue;
      const Lines lines = lines_of(input(n), int(min(end - row, int64_t{kRows})));
      const int line = threadIdx.x / 2, at = threadIdx.x % 2 * (kPlaneColumns / 2);
      if (line >= lines.count || at >= lines.length) continue;
      prefetch(corner(input(n), row) + line * lines.line_stride + at * lines.element_stride);
    }
  }

  // Each half of the block takes every other input.
  FUSEWISE_INLINE void stage_vectors(bool of_columns_too) const {
    const int at = threadIdx.x % kPlaneColumns;
#pragma unroll 1
    for (int n = threadIdx.x / kPlaneColumns; n < kInputs; n += kPlaneThreads / kPlaneColumns) {
      const PlaneOperand& vector = input(n);
      const bool by_row = vector.kind == PlaneOperand::ByRow;
      if (n == F::kDrawn || vector.kind == PlaneOperand::Square) continue;
      if (!by_row && !of_columns_too) continue;
      S value = S(vector.constant);
      if (vector.data && at < (by_row ? rows_ : columns_)) {
        value = load_one<kStorage>(corner(vector, row_) + at * vector.stride[by_row], vector.dtype);
      }
      shared_[vector.place + (by_row ? at : place_of(0, at))] = value;
    }
  }

  FUSEWISE_INLINE void stage_square(const PlaneOperand& from) const {
    const Lines lines = lines_of(from, rows_);
    const char* const start = corner(from, row_);
    with_dtype<kStorage>(from.dtype, [&]<DType kType>(Typed<kType>) {
      constexpr int kBytes = kBytesOf<kType>;
      if (!from.has_packs) {
        const int at = threadIdx.x % kPlaneColumns;
#pragma unroll 8
        for (int line = threadIdx.x / kPlaneColumns; line < lines.count && at < lines.length;
             line += kPlaneThreads / kPlaneColumns) {
          uint32_t words[2];
          load_words<kBytes>(start + line * lines.line_stride + at * lines.element_stride, words);
          const int place = from.is_transposed ? place_of(at, line) : place_of(line, at);
          shared_[from.place + place] = S(element<kType>(words, 0));
        }
      } else if constexpr (kStorage != Storage::Any64) {
        // A pack that is outside loads the first one again.
        const char* const own = start + (own_column() < lines.length ? own_column() * kBytes : 0);
        uint32_t words[kPacks][kShare * kBytes / 4];
        FUSEWISE_UNROLL(u, kPacks) {
          const int line = u * kPlaneStep + team();
          load_words<kShare * kBytes>(own + (line < lines.count ? line : 0) * lines.line_stride,
                                      words[u]);
        }
        FUSEWISE_UNROLL(u, kPacks) {
          const int line = u * kPlaneStep + team();
          S values[kShare];
          FUSEWISE_UNROLL(i, kShare) values[i] = element<kType>(words[u], i);
          if (from.is_transposed) {
            S* const to = shared_ + from.place + place_of(own_column(), line);
            FUSEWISE_UNROLL(i, kShare) to[i * kPlaneColumns] = values[i];
          } else {
            write(from.place, line, values);
          }
        }
      }
    });
  }

  FUSEWISE_INLINE void read_input(int n, int row, S* values) const {
    if (input(n).kind == PlaneOperand::ByRow) {
      const S value = shared_[input(n).place + row];
      FUSEWISE_UNROLL(i, kShare) values[i] = value;
    } else {
      read(input(n).place, input(n).kind == PlaneOperand::Square ? row : 0, values);
    }
  }

  // What is the same in every row stays in registers.
  FUSEWISE_INLINE void hold_columns() {
    FUSEWISE_UNROLL(n, kInputs) {
      if (n != F::kDrawn) read_input(n, 0, in_[n]);
    }
    if constexpr (F::kPivots) {
      const int count = min(rows_, math::kPivotElements);
      S total[kShare] = {};
#pragma unroll 4
      for (int row = 0; row < count; ++row) {
        read_input(0, row, in_[0]);
        FUSEWISE_UNROLL(i, kShare) total[i] += in_[0][i];
      }
      const S per_row = S(1) / S(count);
      FUSEWISE_UNROLL(i, kShare) in_[kInputs][i] = total[i] * per_row;
    }
  }

  FUSEWISE_INLINE void step(int row) {
    FUSEWISE_UNROLL(n, kInputs) {
      if (n == F::kDrawn) {
        const int64_t first = (row_ + row) * args_.columns + column_ + own_column();
        draw_keeps<kShare>(draw_, uint32_t(first), in_[n]);
      } else if (input(n).kind != PlaneOperand::ByColumn) {
        read_input(n, row, in_[n]);
      }
    }
    S out[kShare];
    if constexpr (F::kActivates && kStorage != Storage::Any64) {
      using ShortMath = math::Approximate<float, typename F::ShortPrecision>;
      args_.is_short ? choose_act<ShortMath>(out) : choose_act<FullMath<kStorage>>(out);
    } else {
      apply<FullMath<kStorage>>(args_.options32.act, out);
    }
    if constexpr (kSums == 0) {
      if (!output().has_packs) return write(output().place, row, out);
      char* const to = corner(output(), row_ + row) + own_column() * output().stride[0];
      with_dtype<kStorage>(output().dtype,
                           [&]<DType kType>(Typed<kType>) { store_pack<kType, kShare>(to, out); });
    }
  }

  // One branch for all eight elements.
  template <class M>
  FUSEWISE_INLINE void choose_act(S* out) {
#define FUSEWISE_CASE(name, ...)                                                             \
  if constexpr (constexpr int kRow = int(ActivationRow::name); math::kIsDistinctAct<kRow>) { \
    if (args_.options32.act == kRow) return apply<M>(kRow, out);                             \
  }
    FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
    __builtin_unreachable();
  }

  template <class M>
  FUSEWISE_INLINE void apply(int act, [[maybe_unused]] S* out) {
    const PlaneOptions<S>& options = in_precision<kStorage>(args_.options32, args_.options64);
    FUSEWISE_UNROLL(i, kShare) {
      S x[kInputs + 1], y[kSums + 1];
      FUSEWISE_UNROLL(n, kInputs + int(F::kPivots)) x[n] = in_[n][i];
      F::apply(x, math::AnyAct<M, S>{act, options.parameter}, options, y);
      if constexpr (kSums == 0) out[i] = y[0];
      FUSEWISE_UNROLL(s, kSums) sums_[s][i] += y[s];
    }
  }

  // Without packs, results wait in shared memory so that neighbouring threads can store neighbours.
  FUSEWISE_INLINE void unstage() const {
    const int at = threadIdx.x % kPlaneColumns;
    char* const to = corner(output(), row_) + at * output().stride[0];
    for (int row = threadIdx.x / kPlaneColumns; row < rows_ && at < columns_;
         row += kPlaneThreads / kPlaneColumns) {
      store_one<kStorage>(to + row * output().stride[1], output().dtype,
                          shared_[output().place + place_of(row, at)]);
    }
  }

  // The teams hand their sums over as the rows of a square, which has the output's place.
  FUSEWISE_INLINE void store_sums() const {
    FUSEWISE_UNROLL(s, kSums + int(F::kPivots)) {
      const PlaneOperand& to = input(slot::kSum + s);
      if (to.data == nullptr) continue;
      write(output().place, team(), s < kSums ? sums_[s] : in_[kInputs]);
      __syncthreads();
      if (int(threadIdx.x) < columns_) {
        S total = 0;
        FUSEWISE_UNROLL(row, s < kSums ? kPlaneStep : 1) {
          total += shared_[output().place + place_of(row, threadIdx.x)];
        }
        *reinterpret_cast<S*>(corner(to, slice_) + threadIdx.x * to.stride[0]) = total;
      }
      __syncthreads();
    }
  }

  const PlaneArguments& args_;
  S* shared_;
  uint32_t sample_, slice_;
  int64_t column_, row_;  // Where the square starts,
  int columns_, rows_;    // and how much of it is inside.
  Draw draw_;
  S in_[kInputs + 1][kShare] = {};
  S sums_[kSums + 1][kShare] = {};
};

template <class F, Storage kStorage>
__global__ void __launch_bounds__(kPlaneThreads,
                                  tuning::plane_blocks(F::kInputs, kStorage == Storage::Any64))
    plane_kernel(const __grid_constant__ PlaneArguments args) {
  extern __shared__ uint4 staged[];
  PlaneThread<F, kStorage>(args, reinterpret_cast<Scalar<kStorage>*>(staged)).run();
}

}  // namespace fusewise::cuda
