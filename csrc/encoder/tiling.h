// How products and loops over rows are divided into tasks.
#pragma once

#include <algorithm>
#include <ranges>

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
  // A task's rows and sums then fit in L2.
  static constexpr size_t kMostColumns = kBlock;
  static size_t MostRows(const ProductKernels& kernels) { return HasSmallRows(kernels) ? 260 : 130; }

  // With `whole_blocks`, every task has whole blocks of columns, which it can encode for the next product.
  Tiling(size_t rows, size_t columns, const ProductKernels& kernels, size_t threads, bool whole_blocks)
      : rows_(rows), columns_(columns), row_step_(kernels.row_step) {
    // With this many rows each, threads do better to keep rows of their own and each read all the weights, because
    // activations that pass between cores are slow to arrive.
    const size_t own_rows = HasSmallRows(kernels) ? 200 : 48;
    row_tasks_ = RoundUp(DivideUp(rows, MostRows(kernels)), std::clamp<size_t>(rows / own_rows, 1, threads));
    const size_t wanted = threads == 1 ? 1 : 12 * threads;
    while (!whole_blocks && width_ > kPadding && count() < wanted) width_ /= 2;
    if (count() < wanted) EvenOut(threads);
  }

  size_t count() const { return row_tasks_ * DivideUp(columns_, width_); }

  Task operator[](size_t task) const {
    const size_t across = DivideUp(columns_, width_), column = task % across * width_;
    const size_t first = RowAt(task / across);
    return {first, RowAt(task / across + 1) - first, column, std::min(width_, columns_ - column)};
  }

 private:
  // Fetching a task's weights takes about as long as multiplying this many rows.
  static constexpr size_t kRowsForWeights = 4;

  static bool HasSmallRows(const ProductKernels& kernels) { return kernels.row_bytes < 2 * kBlock; }

  // With few tasks for each thread, cuts the rows so that the busiest thread is done soonest.
  void EvenOut(size_t threads) {
    const size_t across = DivideUp(columns_, width_), steps = DivideUp(rows_, row_step_);
    const auto time = [&](size_t cuts) {
      return DivideUp(cuts * across, threads) * (DivideUp(steps, cuts) * row_step_ + kRowsForWeights);
    };
    for (size_t cuts = row_tasks_ + 1, most = std::min(steps, row_tasks_ + threads); cuts <= most; ++cuts) {
      if (time(cuts) < time(row_tasks_)) row_tasks_ = cuts;
    }
  }

  size_t RowAt(size_t index) const {
    return std::min(rows_, DivideUp(rows_, row_step_) * index / row_tasks_ * row_step_);
  }

  size_t rows_, columns_, row_step_, row_tasks_, width_ = kMostColumns;
};

// Successive rows, few enough to stay in L1.
struct RowGroup {
  static constexpr size_t kMost = 4;
  size_t first, count;

  auto rows() const { return std::views::iota(first, first + count); }
};

constexpr size_t RowTasks(size_t rows, size_t threads) {
  return rows <= RowGroup::kMost ? std::min<size_t>(rows, 1) : std::min(rows, RoundUp(DivideUp(rows, 32), 2 * threads));
}

// Each task of attention copies its keys and values, so sequences are cut only as far as the threads need.
constexpr size_t MostQueriesInATask(size_t rows, size_t heads, size_t threads) {
  return RoundUp(DivideUp(rows * heads, 6 * threads), kQueryBlock);
}

template <class Body>
void ForEachGroupIn(size_t first, size_t end, const Body& body) {
  for (; first < end; first += RowGroup::kMost) body(RowGroup{first, std::min(RowGroup::kMost, end - first)});
}

// Calls body(group, worker) for groups that cover the rows below `rows`.
template <class Body>
void ForEachRowGroup(Team& team, size_t rows, const Body& body) {
  const size_t tasks = RowTasks(rows, team.share());
  team.ForEach(tasks, [&](size_t task, size_t worker) {
    ForEachGroupIn(rows * task / tasks, rows * (task + 1) / tasks, [&](RowGroup group) { body(group, worker); });
  });
}

template <class Body>
void ForEachRow(Team& team, size_t rows, const Body& body) {
  ForEachRowGroup(team, rows, [&](RowGroup group, size_t worker) {
    for (const size_t row : group.rows()) body(row, worker);
  });
}

// Some columns of a product, written or added to the same columns of `out`.
inline void Multiply(Team& team, const Dense& dense, const Operand& input, size_t rows, size_t first_column,
                     size_t columns, Rows out, bool accumulate) {
  if (rows == 0) return;
  const Tiling tiling(rows, columns, dense.kernels(), team.share(), /*whole_blocks=*/false);
  team.ForEach(tiling.count(), [&](size_t index, size_t) {
    const Tiling::Task task = tiling[index];
    const size_t column = first_column + task.first_column;
    dense.Multiply(input, task.first_row, task.rows, column, task.columns, out.From(task.first_row, column),
                   accumulate);
  });
}

}  // namespace model_modifier
