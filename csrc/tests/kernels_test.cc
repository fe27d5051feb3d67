#include <cmath>
#include <complex>

#include "kernels/memory.h"
#include "tests/harness.h"
#include "tests/reference.h"

namespace model_modifier {
namespace {

using reference::Widen;
constexpr Precision kPrecisions[] = {Precision::kFloat32, Precision::kBfloat16, Precision::kInt8};

Array Scaled(Array values, float factor, float offset = 0) {
  for (float& value : values) value = value * factor + offset;
  return values;
}

// The largest error of a product, as a share of its terms' root sum of squares: five deviations of the rounding.
double Tolerance(Precision precision) {
  return precision == Precision::kFloat32 ? 3e-6 : precision == Precision::kBfloat16 ? 0.015 : 0.07;
}

TEST(DenseMatchesAtSizesThatFillNoTile) {
  const size_t shapes[][3] = {{1, 1, 1},     {2, 7, 3},     {3, 65, 17},  {5, 130, 65},
                              {13, 257, 33}, {35, 600, 70}, {47, 31, 129}};
  for (const Precision precision : kPrecisions) {
    for (const auto [rows, depth, columns] : shapes) {
      const Array x = RandomArray(rows * depth, 1), w = RandomArray(depth * columns, 2), bias = RandomArray(columns, 3);
      ExpectNear(RunDense(path.kernels, precision, x, w, bias), reference::Dense(Widen(x), w, bias),
                 Tolerance(precision) * std::sqrt(depth) / 3, NameOf(precision) + (" " + std::to_string(depth)));
    }
  }
}

TEST(DenseKeepsItsAccuracyAtAnyMagnitudeAndWithOneSignedInputs) {
  for (const Precision precision : kPrecisions) {
    for (const auto& [x_size, w_size] : {std::pair{1e12f, 1e-12f}, {1e-12f, 1e12f}, {1e8f, 1e8f}, {1e-8f, 1e-8f}}) {
      const Array x = Scaled(RandomArray(3 * 512, 1), x_size / 2, x_size / 2), bias(20);
      const Array w = Scaled(RandomArray(512 * 20, 2), w_size);
      ExpectNear(RunDense(path.kernels, precision, x, w, bias), reference::Dense(Widen(x), w, bias),
                 Tolerance(precision) * std::sqrt(512) / 3 * x_size * w_size, NameOf(precision));
    }
  }
}

// x·factor and w/factor are the same product.
TEST(Fp32KeepsItsAccuracyWhenChannelsDifferInScale) {
  constexpr size_t kRows = 7, kDepth = 300, kColumns = 40;
  for (const float factor : {1e-25f, 1e-8f, 1e-3f, 1e3f, 2e4f, 1e12f, 1e25f}) {
    Array x = RandomArray(kRows * kDepth, 1), w = RandomArray(kDepth * kColumns, 2);
    for (const size_t channel : {0, 1, 77, 290}) {
      for (size_t row = 0; row < kRows; ++row) x[row * kDepth + channel] *= factor;
      for (size_t column = 0; column < kColumns; ++column) w[channel * kColumns + column] /= factor;
    }
    ExpectNear(RunDense(path.kernels, Precision::kFloat32, x, w, Array(kColumns)),
               reference::Dense(Widen(x), w, Array(kColumns)), Tolerance(Precision::kFloat32) * std::sqrt(kDepth) / 3,
               std::to_string(std::log10(factor)));
  }
}

// The rotation turns a single channel into a block of equal magnitudes, which is the worst case for 16-bit sums.
TEST(Int8DoesNotSaturateWhenEveryProductIsAtItsLimit) {
  Array identity(256 * 256);
  for (size_t i = 0; i < 256; ++i) identity[i * 257] = 1;
  for (const float sign : {1.0f, -1.0f}) {
    const Array x = Scaled(identity, 1000 * sign);
    ExpectNear(RunDense(path.kernels, Precision::kInt8, x, identity, Array(256)), Widen(x), 1000 * 0.01, "identity");
  }
}

// A row that is a multiple of a column meets the bound of Cauchy and Schwarz in every strand at once. One sum
// that overflowed would be off by a quarter of the result.
TEST(Int8DoesNotOverflowWhenRowsLieAlongTheWeights) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    const size_t size = seed < 4 ? 256 : 128;  // in long spans and in short ones
    // Every channel has the same norm, so balancing turns nothing away.
    Array w = RandomArray(size * size, seed), x(w.size());
    for (size_t i = 0; i < w.size(); ++i)
      w[i] = w[i] < 0 ? -1 : 1, x[i % size * size + i / size] = seed % 2 ? w[i] : -w[i];
    ExpectNear(RunDense(path.kernels, Precision::kInt8, x, w, Array(size)), reference::Dense(Widen(x), w, Array(size)),
               0.03 * size, std::to_string(seed));
  }
}

// Version 1 let a strand's norm pass the limit, as it does here in every column.
TEST(Int8WeightsOfVersion1AreMultipliedAtTheirOwnLimits) {
  constexpr size_t kDepth = kBlock;
  StoredDense stored = StoredDense::Of(Precision::kInt8, kDepth, kPadding);
  const Memory bytes(stored.Bytes());
  stored.data = bytes.data(), stored.version = 1;
  std::fill(stored.factors(), static_cast<float*>(stored.values()), 1.0f);
  const Array signs = RandomArray(kDepth / 4 * kPadding, 1);
  for (size_t i = 0; i < kDepth * kPadding; ++i) {
    const size_t k = i / kPadding, column = i % kPadding;
    const int size = column % 2 ? 48 : k % 2 ? 0 : k % 8 < 4 ? 127 : 68;
    static_cast<int8_t*>(stored.values())[i] = (signs[k / 16 * kPadding + column] < 0) == (k % 16 < 8) ? size : -size;
  }
  Array w((kDepth + 1) * kPadding), x(kDepth * kPadding);
  LoadDense(stored, 0, {w.data(), kPadding});
  w.resize(kDepth * kPadding);
  for (size_t i = 0; i < w.size(); ++i) x[i % kPadding * kDepth + i / kPadding] = w[i];
  const reference::Doubles expected = reference::Dense(Widen(x), w, Array(kPadding));
  ExpectNear(RunDense(Dense(path.kernels, stored), x), expected, 0.015 * std::ranges::max(expected), "aligned rows");
}

// One token in twenty is huge in the first channel. The second channel is far from 0 in all.
TEST(Int8CentresOnASteadyMeanButNotOnRareTokens) {
  StoredDense stored = StoredDense::Of(Precision::kInt8, kBlock, kPadding);
  const Memory bytes(stored.Bytes());
  stored.data = bytes.data();
  Array means(kBlock), deviations(kBlock, 1);
  means[0] = means[1] = 10, deviations[0] = 44;
  StoreDense(RandomArray(kBlock * kPadding, 1).data(), Array(kPadding).data(), {means, deviations}, stored);
  ExpectNear({stored.centres(), stored.centres() + 3}, {0, 10, 0}, 0.5, "centres");
}

// Rounding to n steps in a deviation costs 1 / (n·√12) on each side, and n is at least 29.
TEST(Int8HasTheErrorOfItsRoundingAndNoMore) {
  constexpr size_t kRows = 64, kDepth = 512, kColumns = 64;
  for (const float size : {1e-30f, 1e-16f, 1.0f, 1e19f, 1e30f}) {
    const Array x = Scaled(RandomArray(kRows * kDepth, 1), size), w = RandomArray(kDepth * kColumns, 2);
    const Array got = RunDense(path.kernels, Precision::kInt8, x, w, Array(kColumns));
    const reference::Doubles expected = reference::Dense(Widen(x), w, Array(kColumns));
    double errors = 0, squares = 0;
    for (size_t i = 0; i < got.size(); ++i)
      errors += std::pow(got[i] - expected[i], 2), squares += std::pow(expected[i], 2);
    Expect(std::sqrt(errors / squares) < 1.03 * std::sqrt(2.0 / 12) / 29, std::to_string(std::sqrt(errors / squares)));
  }
}

TEST(StoredWeightsLoadBackToTheirRounding) {
  constexpr size_t kChannels = 300, kColumns = 128;
  const Array w = RandomArray(kChannels * kColumns, 1), bias = RandomArray(kColumns, 2);
  const Array means = RandomArray(kChannels, 3), deviations(kChannels, 1e-4f);
  for (const Precision precision : kPrecisions) {
    StoredDense stored = StoredDense::Of(precision, kChannels, kColumns);
    const Memory bytes(stored.Bytes());
    stored.data = bytes.data();
    Array padded = w, loaded((kChannels + 1) * kColumns);
    padded.resize(stored.depth * kColumns);
    StoreDense(padded.data(), bias.data(), {means, deviations}, stored);
    LoadDense(stored, 0, {loaded.data(), kColumns});
    const Array loaded_bias(loaded.end() - kColumns, loaded.end());
    loaded.resize(w.size());
    ExpectNear(loaded, Widen(w), Tolerance(precision), NameOf(precision));
    // The bias makes up for the rounding where the input is at its mean.
    const reference::Doubles at_mean = reference::Dense(Widen(means), loaded, loaded_bias);
    ExpectNear({at_mean.begin(), at_mean.end()}, reference::Dense(Widen(means), w, bias),
               precision == Precision::kBfloat16 ? 0.05 : 1e-4, NameOf(precision));
  }
}

TEST(RowsOfZerosGiveTheBias) {
  const Array bias = RandomArray(9, 1);
  for (const Precision precision : kPrecisions) {
    ExpectNear(RunDense(path.kernels, precision, Array(70), RandomArray(70 * 9, 2), bias), Widen(bias), 0, "zero row");
    ExpectNear(RunDense(path.kernels, precision, RandomArray(70, 3), Array(70 * 9), bias), Widen(bias), 0,
               "zero weights");
  }
}

TEST(ARowsResultDependsOnThatRowAlone) {
  constexpr size_t kRows = 37, kDepth = 300, kColumns = 10;
  const Array w = RandomArray(kDepth * kColumns, 2), bias = RandomArray(kColumns, 3);
  Array x = RandomArray(kRows * kDepth, 1);
  x[5] = std::nanf(""), x[kDepth + 290] = INFINITY;
  x[17 * kDepth] = x[35 * kDepth + 299] = 1e6f;  // which another tile may take
  for (const Precision precision : kPrecisions) {
    const Array all = RunDense(path.kernels, precision, x, w, bias);
    Expect(std::isnan(all[0]) && !std::isfinite(all[kColumns]), "NaN and infinity must show in their rows");
    for (const size_t row : {2, 17, 36}) {
      const Array alone = RunDense(path.kernels, precision, {&x[row * kDepth], &x[row * kDepth] + kDepth}, w, bias);
      Expect(std::equal(alone.begin(), alone.end(), &all[row * kColumns]), NameOf(precision));
    }
  }
}

TEST(ActivationsMatch) {
  for (size_t a = 0; a < path.kernels.activation_count; ++a) {
    const char* name = path.kernels.activations[a].name;
    for (const float range : {1.0f, 8.0f, 1e3f, 1e15f}) {
      const Array x = Scaled(RandomArray(1001, 1), range);
      const reference::Doubles expected = reference::Activate(name, Widen(x));
      ExpectNear(RunActivation(path.kernels, a, x), expected, 3e-7 * std::max(1.0, std::ranges::max(expected)), name);
      ExpectNear(RunActivation(path.kernels, a, x, Precision::kInt8), expected,
                 2.1e-4 + 3e-7 * std::ranges::max(expected), name);
    }
    Expect(std::isnan(RunActivation(path.kernels, a, {-std::nanf("")})[0]), "NaN must stay NaN");
    Expect(std::isnan(RunActivation(path.kernels, a, {std::nanf("")}, Precision::kInt8)[0]), "before int8 too");
  }
}

TEST(SoftmaxMatches) {
  for (const size_t size : {1, 2, 63, 64, 1001}) {
    const Array x = Scaled(RandomArray(size, 1), 8, -200);
    ExpectNear(RunSoftmax(path.kernels, x, false), reference::Softmax(Widen(x), false), 3e-7, "softmax");
    ExpectNear(RunSoftmax(path.kernels, x, true), reference::Softmax(Widen(x), true), 3e-6, "its logarithm");
  }
  Expect(std::isnan(RunSoftmax(path.kernels, {1, NAN, 2}, false)[0]), "NaN must spread");
}

TEST(NormMatchesWhateverTheMean) {
  for (const size_t size : {1, 5, 63, 64, 100, 771}) {
    for (const float mean : {0.0f, 100.0f}) {
      const Array x = Scaled(RandomArray(size, 1), 1, mean), scale = RandomArray(size, 2), shift = RandomArray(size, 3);
      ExpectNear(RunNorm(path.kernels, x, scale, shift, 1e-5f), reference::Normalize(Widen(x), scale, shift, 1e-5f),
                 1e-6 + 3e-7 * mean, "size " + std::to_string(size));
    }
  }
}

TEST(AttentionMatchesWithEveryKindOfMask) {
  const size_t shapes[][3] = {{1, 1, 1}, {3, 5, 7}, {17, 13, 33}, {35, 41, 64}, {19, 300, 40}};
  for (const auto [queries, keys, size] : shapes) {
    const Array q = RandomArray(queries * size, 1), k = RandomArray(keys * size, 2), v = RandomArray(keys * size, 3);
    Array m = RandomArray(queries * keys, 4);
    for (size_t i = 1; i < m.size(); i += 3) m[i] = 0;
    const auto mask = [&](MaskKind kind, float value, bool by_query) {
      return Mask{kind, value, m.data(), 0, by_query ? static_cast<ptrdiff_t>(keys) : 0, 1};
    };
    for (const std::vector<Mask>& masks : std::vector<std::vector<Mask>>{
             {},
             {mask(MaskKind::kAdd, 3, true), mask(MaskKind::kAdd, -2, false)},
             {mask(MaskKind::kSelect, -1e9f, true), mask(MaskKind::kGate, 1, true)},
             {mask(MaskKind::kMultiply, 2, false), mask(MaskKind::kSelect, -INFINITY, false)}}) {
      for (const Precision precision : kPrecisions) {
        ExpectNear(RunAttention(path.kernels, q, k, v, size, 0.4f, masks, {precision}),
                   reference::Attend(Widen(q), Widen(k), Widen(v), 1, size, 0.4f, masks),
                   precision == Precision::kFloat32 ? 2e-6 : 5e-4, std::to_string(keys));
      }
    }
  }
}

// Equal vectors reach the limits of integer sums, and one strong key leaves the others the least of their weights.
TEST(ReducedAttentionHoldsAtItsLimits) {
  constexpr size_t kKeys = 4096, kSize = 128;
  const Array query(kSize, 1), keys(kKeys * kSize, 1);
  ExpectNear(RunAttention(path.kernels, query, keys, keys, kSize, 1, {}, {Precision::kInt8}), Widen(query), 1e-4,
             "equal");
  Array values(kKeys * kSize, 1e6f), is_weak(kKeys, 1);
  std::fill_n(values.begin(), kSize, -1e6f);
  is_weak[0] = 0;
  const std::vector<Mask> masks = {{MaskKind::kAdd, -10, is_weak.data(), 0, 0, 1}};
  ExpectNear(RunAttention(path.kernels, query, keys, values, kSize, 0, masks, {Precision::kInt8}),
             reference::Attend(Widen(query), Widen(keys), Widen(values), 1, kSize, 0, masks), 1e6 * 0.006, "weak keys");
}

// The reference takes both as one mask over queries and keys.
TEST(AttentionMatchesWithAWindowAndRelativeTerms) {
  constexpr int32_t kRows = 11;
  for (const auto& [length, size] : {std::pair{1, 3}, {45, 20}, {150, 64}}) {
    const Array q = RandomArray(length * size, 1), k = RandomArray(length * size, 2), v = RandomArray(length * size, 3);
    Array table = RandomArray(kRows * size, 4), by_distance = RandomArray(2 * length, 5), whole;
    std::vector<int32_t> indices;
    for (int32_t distance = -length; distance < length; ++distance)
      indices.push_back(std::clamp(distance / 2 + 5, 0, kRows - 1));
    const Window window{.before = 20, .after = 7};
    for (int32_t i = 0; i < length; ++i) {
      for (int32_t j = 0; j < length; ++j) {
        const float* row = &table[indices[length + j - i] * size];
        const auto dot = [&](const float* vector) { return std::inner_product(vector, vector + size, row, 0.0); };
        const double terms = by_distance[length + j - i] + 0.25 * dot(&q[i * size]) - 0.5 * dot(&k[j * size]);
        whole.push_back(i - j <= window.before && j - i <= window.after ? terms : -INFINITY);
      }
    }
    const auto expected = reference::Attend(Widen(q), Widen(k), Widen(v), 1, size, 0.4f,
                                            {{MaskKind::kAdd, 1, whole.data(), 0, length, 1}});
    const auto term = [&](float scale) { return RelativeTerm{{table.data(), size_t(size)}, &indices[length], scale}; };
    for (const Precision precision : kPrecisions) {
      const auto run = [&](Window reach) {
        return RunAttention(path.kernels, q, k, v, size, 0.4f,
                            {{MaskKind::kAdd, 1, &by_distance[length], 0, -1, 1, window, -INFINITY}},
                            {precision, reach, {term(0.25f), term(-0.5f)}, kRows});
      };
      ExpectNear(run(window), expected, precision == Precision::kFloat32 ? 2e-6 : 5e-4, NameOf(precision));
      Expect(run(window) == run({}), "skipping keys must change no bit");
    }
  }
}

TEST(RotaryPositionsMatch) {
  for (const bool interleaved : {false, true}) {
    for (const auto& [size, head_size] : {std::pair<size_t, size_t>{2, 2}, {14, 17}, {64, 64}, {72, 80}}) {
      Array row = RandomArray(3 * head_size, 1), cos(size), sin(size);
      reference::Doubles expected = Widen(row);
      for (size_t pair = 0; pair < size / 2; ++pair) {
        const size_t x = interleaved ? 2 * pair : pair, y = interleaved ? x + 1 : x + size / 2;
        cos[x] = cos[y] = std::cos(pair + 1.0), sin[y] = std::sin(pair + 1.0), sin[x] = -sin[y];
        for (size_t head = 0; head < row.size(); head += head_size) {
          const auto turned = std::complex<double>(row[head + x], row[head + y]) * std::polar(1.0, pair + 1.0);
          expected[head + x] = turned.real(), expected[head + y] = turned.imag();
        }
      }
      path.kernels.turn({cos.data(), sin.data(), size, interleaved}, 3, head_size, row.data());
      ExpectNear(row, expected, 3e-7, std::to_string(size));
    }
  }
}

TEST(AttentionPassesOnNaN) {
  for (const Precision precision : kPrecisions) {
    for (size_t part = 0; part < 3; ++part) {
      std::vector<Array> parts(3, RandomArray(5 * 9, 1));
      parts[part][3] = NAN;
      Expect(std::isnan(RunAttention(path.kernels, parts[0], parts[1], parts[2], 9, 1, {}, {precision})[3]),
             NameOf(precision));
    }
  }
}

TEST(APathThatFailsItsSelfTestIsPassedOver) {
  Kernels broken = path.kernels;
  broken.normalize = [](const Norm&, const float*, float*) {};
  const std::vector<Path> paths = {AllPaths().front(),
                                   {"good", "good", path.kernels, true, true},
                                   {"deliberately broken", "broken", broken, true, true}};
  Expect(ChoosePath(paths, "").name == "good", "the next path down must run");
  Expect(&ChoosePath(paths, "baseline") == &paths.front(), "the cap must hold");
}

TEST(APathIsRequestedOnlyWhenItWouldBeChosen) {
  static int requests;
  requests = 0;
  const std::vector<Path> paths = {AllPaths().front(),
                                   {"refused", "refused", path.kernels, true, true, [] { return ++requests < 0; }}};
  Expect(&ChoosePath(paths, "baseline") == &paths.front() && requests == 0, "a path above the cap was requested");
  Expect(&ChoosePath(paths, "") == &paths.front() && requests == 1, "a path that is refused must be passed over");
}

}  // namespace
}  // namespace model_modifier
