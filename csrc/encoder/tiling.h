// How products and loops over rows are divided into tasks.
#pragma once

#include <algorithm>

#include "encoder/team.h"
#include "kernels/dense.h"

namespace model_modifier {

// Rows whose stride is an odd number of cache lines fall into different cache sets.
constexpr size_t Stride(size_t width) { return Padded(width) + 16; }

class Tiling {
 public:
  struct Task {
    size_t first_row, rows, first_column, columns;
  };
  // A task's rows and sums then fit in L2, in fp32 too.
  static constexpr size_t kMostRows = 130, kMostColumns = kBlock;
  static constexpr size_t kFewestRows = 4;

  // With this many rows each, threads do better to keep rows of their own and each read all the weights, because
  // activations that pass between cores are slow to arrive.
  static constexpr size_t kOwnRows = 48;

  // With `whole_blocks`, every task has whole blocks of columns, which it can encode for the next product.
  Tiling(size_t rows, size_t columns, size_t row_step, size_t threads, bool whole_blocks)
      : rows_(rows), columns_(columns), row_step_(row_step) {
    row_tasks_ = RoundUp(DivideUp(rows, kMostRows), std::clamp<size_t>(rows / kOwnRows, 1, threads));
    const size_t wanted = threads == 1 ? 1 : 12 * threads;
    while (!whole_blocks && width_ > kPadding && count() < wanted) width_ /= 2;
    while (count() < wanted / 6 && rows >= 2 * row_tasks_ * std::max(row_step, kFewestRows)) ++row_tasks_;
  }

  size_t count() const { return row_tasks_ * DivideUp(columns_, width_); }

  Task operator[](size_t task) const {
    const size_t across = DivideUp(columns_, width_), column = task % across * width_;
    const size_t first = RowAt(task / across);
    return {first, RowAt(task / across + 1) - first, column, std::min(width_, columns_ - column)};
  }

 private:
  size_t RowAt(size_t index) const {
    return std::min(rows_, DivideUp(rows_, row_step_) * index / row_tasks_ * row_step_);
  }

  size_t rows_, columns_, row_step_, row_tasks_, width_ = kMostColumns;
};

// Calls body(row, worker) for each row below `rows`.
template <class Body>
void ForEachRow(Team& team, size_t rows, const Body& body) {
  const size_t tasks = std::min(DivideUp(rows, 4), RoundUp(DivideUp(rows, 32), 2 * team.share()));
  team.ForEach(tasks, [&](size_t task, size_t worker) {
    for (size_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) body(row, worker);
  });
}

// Some columns of a product, written or added to the same columns of `out`.
inline void Multiply(Team& team, const Dense& dense, const Operand& input, size_t rows, size_t first_column,
                     size_t columns, Rows out, bool accumulate) {
  if (rows == 0) return;
  const Tiling tiling(rows, columns, dense.row_step(), team.share(), /*whole_blocks=*/false);
  team.ForEach(tiling.count(), [&](size_t index, size_t) {
    const Tiling::Task task = tiling[index];
    const size_t column = first_column + task.first_column;
    dense.Multiply(input, task.first_row, task.rows, column, task.columns, out.From(task.first_row, column),
                   accumulate);
  });
}

}  // namespace model_modifier
