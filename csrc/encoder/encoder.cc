#include "encoder/encoder.h"

#include <algorithm>

#include "encoder/pass.h"

namespace model_modifier {
namespace {

// A large batch is computed in chunks of about this many rows, which bounds working memory and keeps it in cache.
size_t ChunkRows(const Team& team) { return std::max<size_t>(1024, 128 * team.share()); }

// Plans some sequences, and zeroes the output rows of theirs that will not be written.
std::vector<SequencePlan> Plan(const Architecture& a, const Batch& batch, Team& team, size_t first, size_t count) {
  std::vector<SequencePlan> plans(count);
  team.ForEach(count, [&](size_t i, size_t) {
    plans[i] = PlanSequence(batch, first + i, a.heads, a.hidden, /*may_drop_keys=*/true);
    const size_t size = batch.length * a.hidden;
    if (plans[i].read.size() < batch.length) std::fill_n(batch.output + (first + i) * size, size, 0.0f);
  });
  return plans;
}

}  // namespace

void Encoder::Run(const Batch& batch, Team& team, ChannelStatistics* statistics) const {
  if (batch.length == 0) return;
  std::vector<SequencePlan> chunk;
  size_t rows = 0;
  const auto run_chunk = [&] {
    if (!RunPass(*this, batch, chunk, team, statistics)) {
      for (SequencePlan& plan : chunk) {
        plan = PlanSequence(batch, plan.sequence, architecture.heads, architecture.hidden, /*may_drop_keys=*/false);
      }
      RunPass(*this, batch, chunk, team, statistics);
    }
    chunk.clear();
    rows = 0;
  };
  constexpr size_t kPlannedAtOnce = 256;
  for (size_t first = 0; first < batch.sequences; first += kPlannedAtOnce) {
    for (SequencePlan& plan :
         Plan(architecture, batch, team, first, std::min(kPlannedAtOnce, batch.sequences - first))) {
      if (plan.rows() == 0) continue;
      if (rows > 0 && rows + plan.rows() > ChunkRows(team)) run_chunk();
      rows += plan.rows();
      chunk.push_back(std::move(plan));
    }
  }
  if (rows > 0) run_chunk();
}

}  // namespace model_modifier
