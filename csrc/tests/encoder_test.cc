#include "encoder/encoder.h"

#include <atomic>
#include <stdexcept>
#include <thread>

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

// Two layers with the same random weights, and a batch with right padding, left padding and none.
struct Model {
  static constexpr size_t kSequences = 3, kLength = 19;

  Model(const Kernels& kernels, Precision precision, bool norm_first)
      : encoder{&kernels, {20, 3, 6, 70, Activation::kGelu, norm_first, 0.4f, {1e-5f, 1e-6f}}, {}} {
    LayerSource source{};
    for (int p = 0; p < kParameterCount; ++p) {
      const Extents extents = ExtentsOf(encoder.architecture, Parameter(p));
      parameters[p] = RandomArray(extents[0] * extents[1] * extents[2], p);
      for (float& value : parameters[p]) value = value * 0.3f + (p == kNorm1Scale || p == kNorm2Scale);
      source.parameters[p] = {parameters[p].data(), {extents[1] * extents[2], extents[2], 1}};
    }
    encoder.layers.assign(2, std::make_shared<Layer>(Layer::From(kernels, encoder.architecture, precision, source)));
    for (size_t i = 5; i < kLength + 7; ++i) padding[i] = 1;
  }

  Mask MaskOf(size_t sequence) const { return {MaskKind::kAdd, -1e4f, &padding[sequence * kLength], 0, 0, 1}; }

  Array Run(size_t threads, bool first_row_only) const {
    Array output(input.size(), 1);
    Threads pool;
    Team team(threads, pool.schedule());
    encoder.Run({input.data(), output.data(), kSequences, kLength, {{MaskOf(0), kLength}}, {}, first_row_only, false},
                team);
    return output;
  }

  Doubles ReferenceLayer(Doubles x, size_t sequence) const {
    const Architecture& a = encoder.architecture;
    const auto dense = [&](const Doubles& in, int kernel) {
      return reference::Dense(in, parameters[kernel], parameters[kernel + 1]);
    };
    for (const int norm : {kNorm1Scale, kNorm2Scale}) {
      const auto normalize = [&] {
        return reference::Normalize(x, parameters[norm], parameters[norm + 1], a.epsilons[norm == kNorm2Scale]);
      };
      const Doubles in = a.norm_first ? normalize() : x;
      const Doubles out =
          norm == kNorm1Scale
              ? dense(reference::Attend(dense(in, kQueryKernel), dense(in, kKeyKernel), dense(in, kValueKernel),
                                        a.heads, a.head_size, a.scale, {MaskOf(sequence)}),
                      kAttentionOutKernel)
              : dense(reference::Activate(a.activation, dense(in, kUpKernel)), kDownKernel);
      for (size_t i = 0; i < x.size(); ++i) x[i] += out[i];
      if (!a.norm_first) x = normalize();
    }
    return x;
  }

  Doubles Reference(bool first_row_only) const {
    Doubles output;
    for (size_t s = 0, size = kLength * 20; s < kSequences; ++s) {
      Doubles x = ReferenceLayer(ReferenceLayer({&input[s * size], &input[s * size] + size}, s), s);
      if (first_row_only) std::fill(x.begin() + 20, x.end(), 0.0);
      output.insert(output.end(), x.begin(), x.end());
    }
    return output;
  }

  Encoder encoder;
  Array parameters[kParameterCount];
  Array input = RandomArray(kSequences * kLength * 20, 99), padding = Array(kSequences * kLength);
};

TEST(EncoderMatchesInEveryPrecision) {
  constexpr double kTolerances[kPrecisionCount] = {1e-5, 0.04, 0.15};
  for (size_t p = 0; p < kPrecisionCount; ++p) {
    for (const bool norm_first : {false, true}) {
      const Model model(path.kernels, Precision(p), norm_first);
      for (const bool first_row_only : {false, true}) {
        ExpectNear(model.Run(2, first_row_only), model.Reference(first_row_only), kTolerances[p], NameOf(Precision(p)));
      }
    }
  }
}

TEST(ConcurrentCallsWithAnyTeamGiveTheSameBits) {
  const Model model(path.kernels, Precision::kInt8, false);
  const Array expected = model.Run(1, false);
  std::atomic<int> wrong = 0;
  {
    Threads callers;
    for (const size_t threads : {2, 3, 8, 32}) {
      callers.schedule()(
          [&, threads] { wrong += (model.Run(threads, false) != expected) + (model.Run(threads, false) != expected); });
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
