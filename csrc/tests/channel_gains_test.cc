#include <cmath>

#include "encoder/stored_layer.h"
#include "tests/harness.h"

namespace model_modifier {
namespace {

constexpr size_t kSize = 64, kOutlier = 5;

// A gated layer whose parameters are ones, and whose shifts are zeros, until a test changes some.
struct PlainLayer {
  enum Weight { kOthers, kGate, kUpKernel, kDownKernel, kScale, kShift, kWeightCount };

  PlainLayer() {
    const auto dense = [](size_t weight) { return DenseDescription{{weight, 0, {kSize, kSize, 1}, {kSize, 1}}, {}}; };
    layer.sizes = {kSize, 1, 1, kSize, kSize, /*gated=*/true};
    layer.precision = Precision::kInt8;
    layer.query = layer.key = layer.value = {{kOthers, 0, {kSize, 1, kSize}, {kSize, 0, 1}}, {}};
    layer.attention_out = {{kOthers, 0, {1, kSize, kSize}, {0, kSize, 1}}, {}};
    layer.gate = dense(kGate), layer.up = dense(kUpKernel), layer.down = dense(kDownKernel);
    layer.norms = {{1, kSize, true, 0, 0, {kScale, 0, {kSize, 1, 1}, {1}}, {kShift, 0, {kSize, 1, 1}, {1}}}};
    layer.attention.norm_after = 0;
    weights[kShift].assign(kSize, 0);
  }

  // How many times as large as the next channel int8 takes the outlier to be, in the input of each part.
  Array Guesses(ChannelHints calibration = {}) const {
    std::vector<TensorView> views;
    for (const Array& weight : weights) views.push_back({DataType::kFloat32, {1, {weight.size()}}, weight.data()});
    const Memory bytes(StoredLayer::Bytes(layer));
    StoredLayer::Write(layer, views, calibration, bytes.data());
    Array guesses;
    for (const Part part : {kQkv, kAttentionOut, kUp, kDown}) {
      const float* factors = StoredLayer::Read(layer, {bytes.data(), bytes.size()}).dense(part).factors();
      guesses.push_back(std::pow(factors[kOutlier + 1] / factors[kOutlier], 2));
    }
    return guesses;
  }

  void SetColumn(Weight weight, float value) {
    for (size_t i = kOutlier; i < weights[weight].size(); i += kSize) weights[weight][i] = value;
  }

  LayerDescription layer{};
  std::vector<Array> weights = std::vector(kWeightCount, Array(kSize* kSize, 1));
};

TEST(Int8TakesAChannelThatIsWrittenStronglyForAnOutlier) {
  ExpectNear(PlainLayer().Guesses(), {1, 1, 1, 1}, 1e-5, "no outlier");
  for (const auto cause :
       {PlainLayer::kGate, PlainLayer::kUpKernel, PlainLayer::kDownKernel, PlainLayer::kScale, PlainLayer::kShift}) {
    for (const float size : {-9.0f, 1e6f}) {
      PlainLayer plain;
      plain.SetColumn(cause, cause == PlainLayer::kShift ? size + 1 : size);
      const double guess = size < 0 ? std::pow(8, 1.25) : 32;  // 9 is 8 times the mean
      const bool is_wide = cause == PlainLayer::kGate || cause == PlainLayer::kUpKernel;
      ExpectNear(plain.Guesses(), is_wide ? std::vector{1., 1., 1., guess} : std::vector{guess, 1., guess, 1.}, 1e-3,
                 Join(cause, " at ", size));
    }
  }
}

TEST(Int8GuessesNothingFromWeightsOfZero) {
  PlainLayer plain;
  for (Array& weight : plain.weights) weight.assign(weight.size(), 0);
  ExpectNear(plain.Guesses(), {1, 1, 1, 1}, 1e-5, "zeros");
}

TEST(CalibrationTakesThePlaceOfTheGuess) {
  PlainLayer plain;
  plain.SetColumn(PlainLayer::kScale, 9);
  const Array means(4 * kSize), deviations(4 * kSize, 1);
  ExpectNear(plain.Guesses({means, deviations}), {1, 1, 1, 1}, 1e-5, "calibrated");
}

}  // namespace
}  // namespace model_modifier
