#include "encoder/tiling.h"

#include <algorithm>

#include "description/require.h"
#include "tests/harness.h"

namespace model_modifier {
namespace {

constexpr size_t kManyThreads[] = {32, 64};

// The share of the threads' time that is work, when each takes its range of the tasks as a Team deals them.
double Evenness(const std::vector<size_t>& work, size_t threads) {
  size_t total = 0, most = 0;
  for (size_t thread = 0; thread < threads; ++thread) {
    size_t own = 0;
    for (size_t i = work.size() * thread / threads; i < work.size() * (thread + 1) / threads; ++i) own += work[i];
    total += own, most = std::max(most, own);
  }
  return static_cast<double>(total) / static_cast<double>(most * threads);
}

TEST(TasksCoverAProductOnce) {
  const ProductKernels& kernels = path.kernels[Precision::kInt8];
  for (const size_t threads : {1, 2, 3, 32, 64}) {
    for (const size_t rows : {1, 2, 7, 16, 53, 131, 427}) {
      for (const size_t columns : {64, 384, 1600}) {
        for (const bool whole_blocks : {false, true}) {
          const Tiling tiling(rows, columns, kernels, threads, whole_blocks);
          std::vector<int> times(rows * columns / kPadding);
          for (size_t i = 0; i < tiling.count(); ++i) {
            const Tiling::Task task = tiling[i];
            Expect(task.rows <= Tiling::MostRows(kernels) + kOperandSlack,
                   "a task has more rows than there is room for");
            Expect(!whole_blocks || task.columns == BlockSize(columns, task.first_column), "a block is cut");
            for (size_t c = task.first_column; c < task.first_column + task.columns; c += kPadding) {
              for (size_t r = 0; r < task.rows; ++r) ++times.at(c / kPadding * rows + task.first_row + r);
            }
          }
          Expect(times == std::vector<int>(times.size(), 1), Join(rows, " by ", columns, " among ", threads));
        }
      }
    }
  }
}

// The products of BERT-base and BERT-large, from one short request up.
TEST(AProductDividesEvenlyAmongManyThreads) {
  for (const Precision precision : {Precision::kFloat32, Precision::kInt8}) {
    const size_t step = path.kernels[precision].row_step;
    for (const size_t threads : kManyThreads) {
      for (const size_t rows : {16, 53, 128, 384, 1024, 4096}) {
        for (const size_t columns : {768, 1024, 2304, 3072, 4096}) {
          for (const bool whole_blocks : {false, true}) {
            if (whole_blocks && (columns < 3072 || rows < 128)) continue;
            const Tiling tiling(rows, columns, path.kernels[precision], threads, whole_blocks);
            std::vector<size_t> work;
            for (size_t i = 0; i < tiling.count(); ++i)
              work.push_back(DivideUp(tiling[i].rows, step) * tiling[i].columns);
            // No task can be smaller than a tile's rows by a panel's columns.
            const size_t smallest_tasks = DivideUp(rows, step) * columns / (whole_blocks ? kBlock : kPadding);
            const double most = Evenness(std::vector<size_t>(smallest_tasks, 1), threads);
            const double evenness = Evenness(work, threads);
            // Cutting few rows further would only have more threads fetch the same weights.
            Expect(evenness >= (rows == 16   ? 0.55
                                : rows == 53 ? 0.75
                                             : 0.85) *
                                   most,
                   Join(rows, " by ", columns, " among ", threads, ": ", evenness, " where ", most, " is possible"));
          }
        }
      }
    }
  }
}

TEST(RowsAndAttentionDivideEvenlyAmongManyThreads) {
  constexpr size_t kHeads = 12;
  for (const size_t threads : kManyThreads) {
    for (const size_t rows : {128, 384, 512, 4096}) {
      std::vector<size_t> work;
      for (size_t task = 0, tasks = RowTasks(rows, threads); task < tasks; ++task) {
        work.push_back(rows * (task + 1) / tasks - rows * task / tasks);
      }
      Expect(Evenness(work, threads) == 1, Join(rows, " rows among ", threads));
      work.clear();
      for (size_t first = 0, most = MostQueriesInATask(rows, kHeads, threads); first < rows; first += most) {
        work.insert(work.end(), kHeads, std::min(most, rows - first));
      }
      Expect(Evenness(work, threads) >= 0.75, Join(rows, " queries among ", threads));
    }
  }
}

}  // namespace
}  // namespace model_modifier
