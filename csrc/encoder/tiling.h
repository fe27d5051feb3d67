// How a product is divided into tasks.
#pragma once

#include <algorithm>

#include "kernels/kernels.h"

namespace model_modifier {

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

}  // namespace model_modifier
