#include <atomic>
#include <random>
#include <stdexcept>
#include <thread>

#include "encoder/model.h"
#include "encoder/thread_pool.h"
#include "tests/harness.h"
#include "tests/reference.h"

namespace model_modifier {
namespace {

using reference::Doubles;

// A pool that starts a thread for each task.
class Threads {
 public:
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }
  Team::Schedule schedule() {
    return [this](std::function<void()> task) { threads_.emplace_back(std::move(task)); };
  }

 private:
  std::vector<std::thread> threads_;
};

// Embeddings, two layers with the same random weights, and a mean. The batch has right padding, left padding and none.
struct Example {
  static constexpr size_t kSequences = 3, kLength = 19, kWords = 11, kHidden = 20, kHeads = 3, kHeadSize = 6,
                          kWide = 70;
  struct Affine {
    Array factors, terms;
    std::string json;
  };

  Example(Precision precision, bool norm_first, bool padding_is_read)
      : norm_first(norm_first), padding_is_read(padding_is_read) {
    const std::string mask = R"({"input":1,"axes":["batch","key"]})", norm = norm_first ? "norm_before" : "norm_after";
    const std::string layer =
        Join(R"({"attention":{"heads":3,"head_size":6,"scale":0.4,"masks":[0],"query":{)", query.json, R"(},"key":{)",
             key.json, R"(},"value":{)", value.json, R"(},"output":{)", output.json, "},\"", norm,
             R"(":{"epsilon":1e-5,)", norms[0].json, R"(}},"feed_forward":{"size":70,"activation":"gelu","up":{)",
             up.json, R"(},"down":{)", down.json, "},\"", norm, R"(":{"epsilon":1e-5,)", norms[1].json, "}}}");
    json = Join(
        R"({"format_version":2,"hidden_size":20,"weights":[{"dtype":"float32","shape":[)", values.size(),
        R"(]}],"embeddings":{"size":20,"lookups":[{"rows":11,"table":{"weight":0,"offset":0,"strides":[20,1]},)",
        R"("index":{"input":0,"axes":["batch","token"]}}]},"masks":[{"kind":"add","value":-10000,"formula":{"op":"not","of":[)",
        mask, R"(]}}],"layers":[)", layer, ",", layer, R"(],"head":[{"from":0,"op":"pool","kind":"sum","weight":)",
        mask, R"(,"divisor":{"op":"sum","of":[)", mask, R"(]}}],"outputs":[0,1],"rows":{"masks":[)",
        padding_is_read ? "1" : mask, R"(]},"settings":{"quantization":)", std::boolalpha,
        precision == Precision::kInt8, R"(,"bfloat16":)", precision == Precision::kBfloat16, "}}");
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = i * 7 % kWords, keep[i] = i < 5 || i >= kLength + 7;
  }

  Affine Add(const char* first, const char* second, size_t depth, size_t columns, std::string strides,
             std::string term_strides) {
    const auto add = [&](const char* name, Array& array, size_t size, float mean, const std::string& steps) {
      array = RandomArray(size, values.size());
      for (float& number : array) number = number * 0.3f + mean;
      values.insert(values.end(), array.begin(), array.end());
      return Join('"', name, R"(":{"weight":0,"offset":)", values.size() - size, R"(,"strides":[)", steps, "]}");
    };
    Affine affine;
    affine.json = add(first, affine.factors, depth * columns, depth == 1, strides);
    affine.json.append(",").append(add(second, affine.terms, columns, 0, term_strides));
    return affine;
  }

  std::vector<TensorView> Weights() const { return {{DataType::kFloat32, {1, {values.size()}}, values.data()}}; }

  // All outputs, one after another.
  Array Run(const Kernels& kernels, size_t threads, const std::string& text, Tensors weights) const {
    Threads pool;
    Team team(threads, pool.schedule());
    const auto description = std::make_shared<const Description>(ParseDescription(text));
    const Model model(kernels, description, weights, HashWeights(*description, weights, team), team);
    const Shape shape{2, {kSequences, kLength}};
    const TensorView inputs[] = {{DataType::kInt32, shape, ids.data()}, {DataType::kInt32, shape, keep.data()}};
    std::vector<Array> outputs;
    model.Run(
        inputs, weights, [&](size_t, const Shape& out) { return outputs.emplace_back(out.elements(), 1).data(); },
        team);
    Array all;
    for (const Array& array : outputs) all.insert(all.end(), array.begin(), array.end());
    return all;
  }
  Array Run(const Kernels& kernels, size_t threads) const { return Run(kernels, threads, json, Weights()); }

  Doubles ReferenceLayer(Doubles x, const Array& padding) const {
    const auto dense = [&](const Doubles& in, const Affine& affine) {
      return reference::Dense(in, affine.factors, affine.terms);
    };
    const Mask mask{MaskKind::kAdd, -1e4f, padding.data(), 0, 0, 1};
    for (const Affine& norm : norms) {
      const auto normalize = [&] { return reference::Normalize(x, norm.factors, norm.terms, 1e-5f); };
      const Doubles in = norm_first ? normalize() : x;
      const Doubles out = &norm == norms ? dense(reference::Attend(dense(in, query), dense(in, key), dense(in, value),
                                                                   kHeads, kHeadSize, 0.4f, {mask}),
                                                 output)
                                         : dense(reference::Activate("gelu", dense(in, up)), down);
      for (size_t i = 0; i < x.size(); ++i) x[i] += out[i];
      if (!norm_first) x = normalize();
    }
    return x;
  }

  Doubles Reference() const {
    Doubles hidden, means(kSequences * kHidden);
    for (size_t first = 0; first < ids.size(); first += kLength) {
      Doubles x;
      Array padding;
      for (size_t i = first; i < first + kLength; ++i) {
        x.insert(x.end(), &values[ids[i] * kHidden], &values[(ids[i] + 1) * kHidden]);
        padding.push_back(!keep[i]);
      }
      x = ReferenceLayer(ReferenceLayer(x, padding), padding);
      for (size_t i = 0; i < x.size(); ++i) {
        const bool is_kept = keep[first + i / kHidden];
        means[first / kLength * kHidden + i % kHidden] += is_kept * x[i] / std::ranges::count(padding, 0);
        hidden.push_back(is_kept || padding_is_read ? x[i] : 0);
      }
    }
    hidden.insert(hidden.end(), means.begin(), means.end());
    return hidden;
  }

  const bool norm_first, padding_is_read;
  Array values = RandomArray(kWords * kHidden, 99);
  const Affine query = Add("kernel", "bias", kHidden, 18, "18,6,1", "6,1"),
               key = Add("kernel", "bias", kHidden, 18, "18,6,1", "6,1"),
               value = Add("kernel", "bias", kHidden, 18, "18,6,1", "6,1"),
               output = Add("kernel", "bias", 18, kHidden, "120,20,1", "1"),
               up = Add("kernel", "bias", kHidden, kWide, "70,1", "1"),
               down = Add("kernel", "bias", kWide, kHidden, "20,1", "1"),
               norms[2] = {Add("scale", "shift", 1, kHidden, "1", "1"), Add("scale", "shift", 1, kHidden, "1", "1")};
  std::array<int32_t, kSequences * kLength> ids, keep;
  std::string json;
};

TEST(EncoderMatchesInEveryPrecision) {
  constexpr double kTolerances[kPrecisionCount] = {1e-5, 0.04, 0.15};
  for (size_t p = 0; p < kPrecisionCount; ++p) {
    for (const bool norm_first : {false, true}) {
      for (const bool padding_is_read : {false, true}) {
        const Example example(Precision(p), norm_first, padding_is_read);
        ExpectNear(example.Run(path.kernels, 2), example.Reference(), kTolerances[p], NameOf(Precision(p)));
      }
    }
  }
}

TEST(ACompactModelGivesTheSameBits) {
  for (size_t p = 0; p < kPrecisionCount; ++p) {
    const Example example(Precision(p), false, false);
    Team team(3, [](auto task) { RunInPool(std::move(task), 2); });
    const CompactModel compact = Compact(example.json, example.Weights(), team);
    std::vector<TensorView> weights;
    for (const Memory& bytes : compact.weights)
      weights.push_back({DataType::kUint8, {1, {bytes.size()}}, bytes.data()});
    Expect(weights.size() == 2, "equal layers must be stored once, beside the table");
    Expect(example.Run(path.kernels, 1, compact.description, weights) == example.Run(path.kernels, 1),
           NameOf(Precision(p)));
  }
}

// Under the sanitizers this also shows that no view or formula reads out of bounds.
TEST(ADescriptionWithAnotherDigitRunsOrIsRefused) {
  const Example example(Precision::kFloat32, false, false);
  std::mt19937 random(0);
  size_t refused = 0;
  constexpr size_t kTrials = 100;
  for (size_t trial = 0; trial < kTrials; ++trial) {
    std::string text = example.json;
    const size_t at = std::min(text.find_first_of("0123456789", random() % text.size()), text.size() - 1);
    text.replace(at, random() % 2, 1, "0123456789-"[random() % 11]);
    try {
      example.Run(path.kernels, 1, text, example.Weights());
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  Expect(refused > kTrials / 5 && refused < kTrials * 4 / 5, Join(refused, " were refused"));
}

TEST(ConcurrentCallsWithAnyTeamGiveTheSameBits) {
  const Example example(Precision::kInt8, false, true);
  const Array expected = example.Run(path.kernels, 1);
  std::atomic<int> wrong = 0;
  {
    Threads callers;
    for (const size_t threads : {2, 3, 8, 32}) {
      callers.schedule()([&, threads] {
        wrong += (example.Run(path.kernels, threads) != expected) + (example.Run(path.kernels, threads) != expected);
      });
    }
  }
  Expect(wrong == 0, "results differ");
}

TEST(ATeamRunsEachTaskOnceAndPassesOnAnException) {
  Threads pool;
  Team team(4, pool.schedule());
  for (size_t count = 0; count < 200; ++count) {
    std::vector<int> runs(count);
    team.ForEach(count, [&](size_t task, size_t) { ++runs[task]; });
    Expect(runs == std::vector<int>(count, 1), "a task was lost or repeated");
  }
  try {
    team.ForEach(50, [](size_t task, size_t) { task == 49 ? throw std::bad_alloc() : void(); });
    Expect(false, "the exception was lost");
  } catch (const std::bad_alloc&) {
  }
}

TEST(ATeamFinishesWhenNoHelperEverArrives) {
  const Team::Schedule busy = [](auto) {}, full = [](auto task) { task(); };
  for (const Team::Schedule& pool : {busy, full}) {
    Team team(4, pool);
    size_t sum = 0;
    team.ForEach(10, [&](size_t task, size_t) { sum += task; });
    Expect(sum == 45, "tasks were lost");
  }
}

}  // namespace
}  // namespace model_modifier
