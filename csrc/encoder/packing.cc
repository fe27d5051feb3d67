#include "encoder/packing.h"

#include <algorithm>
#include <bit>
#include <cinttypes>
#include <map>
#include <mutex>

#include "encoder/hash.h"
#include "encoder/stored_layer.h"
#include "encoder/table.h"

namespace model_modifier {
namespace {

// Everything that some stored bytes depend on, with each weight as its hash.
using Key = std::vector<uint64_t>;

void AppendSource(const Source& source, const Hashes& hashes, Key& key) {
  if (source.stored) key.push_back(hashes[*source.stored]);
  for (const View& view : source.views) {
    key.insert(key.end(), {view.weight ? hashes[*view.weight] : 0, view.offset});
    for (const Extents& extents : {view.shape, view.strides}) key.insert(key.end(), extents.begin(), extents.end());
  }
}

void AppendNorm(const NormDescription& norm, Key& key) {
  key.insert(key.end(), {norm.groups, norm.size, std::bit_cast<uint32_t>(norm.scale_offset)});
}

// A layer, a step or a table.
struct Piece {
  const Source* source;
  Key key;
  size_t bytes;
  std::function<void(std::byte* zeroed)> store;
};

class Pieces {
 public:
  Pieces(const Description& description, Tensors weights, const Hashes& hashes)
      : calibration_(description.calibration),
        weights_(weights),
        hashes_(hashes),
        calibrated_(!calibration_.means.empty() && (description.compact || calibration_.fingerprint.empty() ||
                                                    calibration_.fingerprint == Fingerprint(description, hashes))) {}

  bool calibrated() const { return calibrated_; }

  Piece Of(const LayerDescription& layer) const {
    const auto [hidden, heads, key_value_heads, head_size, intermediate, gated] = layer.sizes;
    Key key = {kLayer,
               hidden,
               heads,
               key_value_heads,
               head_size,
               intermediate,
               gated,
               layer.relative_rows,
               layer.norms.size(),
               uint64_t(layer.precision)};
    for (const NormDescription& norm : layer.norms) AppendNorm(norm, key);
    for (const auto& term : layer.relative) key.push_back(term.has_value());
    for (const Residual* residual : {&layer.attention, &layer.feed_forward}) {
      key.insert(key.end(), {residual->layer_scale.weight.has_value(), residual->output_norm.value_or(SIZE_MAX)});
    }
    AppendSource(layer.source, hashes_, key);
    ChannelHints hints{};
    if (calibrated_ && layer.precision == Precision::kInt8) {
      hints =
          ChannelHints{calibration_.means, calibration_.deviations}.Slice(layer.first_channel, layer.sizes.channels());
      for (const auto values : {hints.means, hints.deviations}) key.push_back(Hash(std::as_bytes(values)));
    }
    return {&layer.source, key, StoredLayer::Bytes(layer),
            [&layer, hints, weights = weights_](std::byte* out) { StoredLayer::Write(layer, weights, hints, out); }};
  }

  Piece Of(const StepDescription& step) const {
    Key key = {kStep, step.kind, step.in.width, step.out.width, uint64_t(step.precision)};
    AppendNorm(step.norm, key);
    AppendSource(step.source, hashes_, key);
    return {&step.source, key, StoredStepBytes(step),
            [&step, weights = weights_](std::byte* out) { StoreStep(step, weights, out); }};
  }

  // Tables are not hashed, so this key holds only within one model.
  Piece Of(const TableDescription& table) const {
    const View& view = table.view;
    return {
        &table.source,
        {kTable, *view.weight, view.offset, view.strides[0], view.strides[1], table.rows, table.size, table.rounded},
        StoredTableBytes(table),
        [&table, weights = weights_](std::byte* out) { StoreTable(table, weights, out); }};
  }

 private:
  enum : uint64_t { kLayer, kStep, kTable };

  const Calibration& calibration_;
  Tensors weights_;
  const Hashes& hashes_;
  bool calibrated_;
};

Memory Store(const Piece& piece) {
  Memory bytes(piece.bytes);
  piece.store(bytes.data());
  return bytes;
}

// Packs what no live model has packed yet.
class Sharing {
 public:
  Sharing(const Kernels& kernels, const Pieces& pieces, Tensors weights)
      : kernels_(kernels), pieces_(pieces), weights_(weights) {
    std::erase_if(Live(), [](const auto& entry) { return entry.second.expired(); });
  }

  // Run() fills `packed`.
  template <class Packed, class Part>
  void Request(const Part& part, std::shared_ptr<const Packed>& packed) {
    Piece piece = pieces_.Of(part);
    piece.key.push_back(reinterpret_cast<uintptr_t>(&kernels_));
    piece.key.push_back(std::is_same_v<Packed, FoldedHeads>);
    const auto [entry, is_new] = wanted_.try_emplace(piece.key, Live()[piece.key].lock());
    std::shared_ptr<const void>& shared = entry->second;
    deliveries_.push_back([&] { packed = std::static_pointer_cast<const Packed>(shared); });
    if (!is_new || shared) return;
    jobs_.push_back([&, piece] {
      if (piece.source->stored) {
        shared = std::make_shared<Packed>(kernels_, part, weights_[*piece.source->stored].bytes());
        weights_[*piece.source->stored].Release();
      } else {
        shared = std::make_shared<Packed>(kernels_, part, std::span(Store(piece).data(), piece.bytes));
      }
    });
  }

  void Run(Team& team) {
    team.ForEach(jobs_.size(), [&](size_t job, size_t) { jobs_[job](); });
    for (const auto& [key, shared] : wanted_) Live()[key] = shared;
    for (const auto& deliver : deliveries_) deliver();
  }

 private:
  static std::map<Key, std::weak_ptr<const void>>& Live() {
    static auto& live = *new std::map<Key, std::weak_ptr<const void>>;
    return live;
  }
  static inline std::mutex live_mutex_;

  const std::lock_guard<std::mutex> lock_{live_mutex_};
  const Kernels& kernels_;
  const Pieces& pieces_;
  Tensors weights_;
  std::map<Key, std::shared_ptr<const void>> wanted_;
  std::vector<std::function<void()>> jobs_, deliveries_;
};

}  // namespace

Hashes HashWeights(const Description& description, Tensors weights, Team& team) {
  description.CheckWeights(weights);
  Hashes hashes(weights.size());
  team.ForEach(weights.size(), [&](size_t i, size_t) {
    hashes[i] = description.weights[i].packed ? Hash(weights[i].bytes()) : 0;
    weights[i].Release();
  });
  return hashes;
}

std::string Fingerprint(const Description& description, const Hashes& hashes) {
  Key key;
  for (const LayerDescription& layer : description.layers) AppendSource(layer.source, hashes, key);
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, Hash(std::as_bytes(std::span(key))));
  return digits;
}

PackedWeights::PackedWeights(const Kernels& kernels, const Description& description, Tensors weights,
                             const Hashes& hashes, Team& team)
    : layers(description.layers.size()),
      embedding_steps(description.embedding_steps.size()),
      head(description.head.size()) {
  for (const TableDescription& table : description.tables) {
    Require(!table.source.stored || weights[*table.source.stored].bytes().size() == StoredTableBytes(table),
            "the compact table of ", table.source.pointer, " is of other sizes than the model states");
  }
  const Pieces pieces(description, weights, hashes);
  Sharing sharing(kernels, pieces, weights);
  for (size_t i = 0; i < layers.size(); ++i) sharing.Request(description.layers[i], layers[i]);
  if (description.layers.back().folds_heads) sharing.Request(description.layers.back(), folded_heads);
  for (const auto& [steps, packed] :
       {std::tie(description.embedding_steps, embedding_steps), std::tie(description.head, head)}) {
    for (size_t i = 0; i < steps.size(); ++i) {
      if (steps[i].has_parameters()) sharing.Request(steps[i], packed[i]);
    }
  }
  sharing.Run(team);
}

CompactModel Compact(std::string_view json, Tensors weights, Team& team) {
  const Description description = ParseDescription(json);
  Require(!description.compact, "these weights are compact already");
  Require(description.calibration.record_into.empty(), "a model cannot be made compact while it records calibration");
  const Hashes hashes = HashWeights(description, weights, team);
  const Pieces pieces(description, weights, hashes);

  std::vector<Piece> distinct;
  std::vector<size_t> sizes;
  std::map<Key, size_t> index_of;
  std::vector<std::pair<const Source*, size_t>> stored;
  const auto add = [&](const Piece& piece) {
    const auto [entry, is_new] = index_of.emplace(piece.key, distinct.size());
    if (is_new) distinct.push_back(piece), sizes.push_back(piece.bytes);
    stored.emplace_back(piece.source, entry->second);
  };
  for (const LayerDescription& layer : description.layers) add(pieces.Of(layer));
  for (const TableDescription& table : description.tables) add(pieces.Of(table));
  for (const auto* steps : {&description.embedding_steps, &description.head}) {
    for (const StepDescription& step : *steps) {
      if (step.has_parameters()) add(pieces.Of(step));
    }
  }

  CompactModel compact{.description = CompactDescription(json, stored, sizes, pieces.calibrated()), .weights = {}};
  for (const size_t size : sizes) compact.weights.emplace_back(size);
  team.ForEach(distinct.size(), [&](size_t i, size_t) { distinct[i].store(compact.weights[i].data()); });
  return compact;
}

}  // namespace model_modifier
