"""What layers have beyond BERT's, in any mix, and the keys that are left out with each."""

import base64
import resource

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from model_modifier import _native, ops
from tests.op.described import DISTANCE, IDS, KEEP, KEY, PRECISIONS, Described, assert_matches, op, rows_computed

LOWEST = float(np.finfo(np.float32).min)
PADDING = {"kind": "add", "value": LOWEST, "formula": op("subtract", 1, KEEP)}
PADDED_QUERIES = {"kind": "select", "value": LOWEST, "formula": {"input": 1, "axes": ["batch", "query"]}}


def windowed(mask, outside, **sides):
    return mask | {"window": sides | {"outside": outside}}


class Mixed(Described):
    """Layers with drawn features, of which the rows that are not padding are read."""

    def __init__(self, seed, **settings):
        super().__init__(hidden=24 + seed % 50, seed=seed, **settings)
        before, after = (int(side) for side in self.random.integers(0, 25, 2))
        keep = {"kind": "select", "value": -1e4, "formula": KEEP}
        self.description["masks"] = [
            PADDING,
            windowed(PADDING, 1, before=before, after=after),
            windowed(keep, 0, after=0),
            windowed({"kind": "add", "value": 1, "formula": 0}, "-inf", before=before),
            windowed({"kind": "add", "value": -0.1, "formula": op("abs", DISTANCE)}, 20, before=3, after=after),
            PADDED_QUERIES,
            windowed({"kind": "gate", "value": 1, "formula": KEEP}, 0.5, after=2),
            {"kind": "add", "value": 0.05, "formula": DISTANCE},
        ]
        self.description |= {
            "embeddings": {"size": self.hidden, "lookups": [self.lookup(self.words, IDS)]},
            "layers": [self.drawn_layer() for _ in range(self.pick(1, 2, 3))],
            "head": [{"from": 0, "op": "norm", **self.drawn_norm()}],
            "outputs": [1],
            "rows": {"masks": [KEEP]},
        }

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def some(self, **makers):
        return {key: make() for key, make in makers.items() if self.pick(False, True)}

    def drawn_norm(self, *shape):
        norm = self.norm(*shape) | {"epsilon": 0.01} | self.some(kind=lambda: "rms", scale_offset=lambda: -0.5)
        return {key: value for key, value in norm.items() if key != "shift" or self.pick(False, True)}

    def rotary(self, head_size):
        pairs = self.pick(head_size // 2, max(head_size // 4, 1))
        tables = {"rows": 150, "cos": self.view(150, pairs, deviation=0.7), "sin": self.view(150, pairs, deviation=0.7)}
        angles = self.pick({"frequencies": self.view(pairs)}, tables) | self.some(factor=lambda: 1.1)
        return {"layout": self.pick("halves", "interleaved"), "size": 2 * pairs, **angles}

    def relative(self, heads, head_size):
        rows = self.pick(1, 7, 90)

        def term(sign):
            index = op("minimum", op("maximum", op("add", op("multiply", sign, DISTANCE), rows // 2), 0), rows - 1)
            return {"table": self.view(rows, heads, head_size, deviation=1), "index": index, "scale": 0.1 * sign}

        return {
            "rows": rows,
            **{name: term(self.pick(1, -1)) for name in self.pick(["keys"], ["queries"], ["keys", "queries"])},
        }

    def drawn_layer(self):
        shared, size, hidden = self.pick(1, 2), self.pick(6, 17, 36, 64), [self.hidden]
        heads, wide = shared * self.pick(1, 2, 3), self.pick(30, 256, 330, 600)
        masks = self.pick([0], [1], [2], [0, 3], [3, 2], [4, 0], [1, 5], [1, 6], [7, 0], [1, 7])
        layer = self.layer(heads, size, wide, self.pick("gelu", "silu"), ([], []), masks)
        layer["attention"] |= {name: self.dense(hidden, [shared, size]) for name in ("key", "value")}
        layer["attention"] |= {"key_value_heads": shared} | self.some(
            query_norm=lambda: self.drawn_norm(heads, size),
            key_norm=lambda: self.drawn_norm(shared, size),
            rotary=lambda: self.rotary(size),
            relative=lambda: self.relative(heads, size),
            row_factor=lambda: op("divide", 5, op("add", KEY, 5)),
        )
        layer["feed_forward"] |= self.some(gate=lambda: self.dense(hidden, [wide]))
        for sublayer in layer.values():
            sublayer |= self.some(**dict.fromkeys(("norm_before", "output_norm", "norm_after"), self.drawn_norm))
            sublayer |= self.some(layer_scale=lambda: self.view(self.hidden, mean=0.5))
        return layer


@pytest.mark.parametrize("seed", range(60))
def test_a_mix_matches_float64_and_drops_its_padding(seed):
    model = Mixed(seed)
    inputs = model.inputs(model.random.integers(1, 75, 2))
    if seed % 3 == 0:  # padding on the left, and holes
        inputs = [np.ascontiguousarray(array[:, ::-1]) for array in inputs]
        inputs[1][:, 5::7] = 0
    (got,), (expected,) = model(inputs), model.reference(inputs)
    assert_allclose(got, expected * inputs[1][..., None], atol=1e-4)
    if not any(2 in layer["attention"]["masks"] for layer in model.description["layers"]):  # whose -10000 needs norms
        assert rows_computed(model, inputs) == inputs[1].sum()


@pytest.mark.parametrize("seed", range(30))
def test_a_mix_has_the_same_bits_alone_compact_and_in_the_op(seed):
    model = Mixed(seed, **PRECISIONS[seed % 3])
    lengths = [140, 1, 37, 81]
    inputs = model.inputs(lengths, 150)
    (padded,) = model(inputs)
    description, weights = _native.compact(model.json(), model.weights)
    assert "strides" not in description
    assert_array_equal(ops.described_bert_op(inputs, weights, description)[0], padded)
    alone = _native.Model(description, weights, 1 + seed % 2 * 6)
    for i, length in enumerate(lengths):
        assert_array_equal(alone.run([array[i : i + 1, :length] for array in inputs])[0][0], padded[i, :length])
    (expected,) = model.reference([array[2:3, :37] for array in inputs])
    assert np.std(padded[2, :37] - expected) < [1e-5, 0.02, 0.08][seed % 3] * np.std(expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_mix_trims_its_last_layer(seed):
    model = Mixed(seed)
    model.description["head"].append(
        {"from": 1, "op": "pool", "kind": "last", "position": op("subtract", op("sum", KEEP), 1)}
    )
    model.description |= {"outputs": [2], "rows": {}}
    assert_matches(model, model.inputs([60, 9]))


def first_row_alone(model):
    """Its last layer then folds its keys and values into that query."""
    for feature in ("key_norm", "rotary", "relative"):
        model.description["layers"][-1]["attention"].pop(feature, None)
    model.description |= {"head": [{"from": 0, "op": "pool", "kind": "first"}], "outputs": [1], "rows": {"first": True}}
    return model


@pytest.mark.parametrize("seed", range(45))
def test_a_mix_read_at_its_first_row_matches_float64_and_has_the_same_bits_alone(seed):
    model, lengths = first_row_alone(Mixed(seed, **PRECISIONS[seed % 3])), [70, 1, 23]
    inputs = model.inputs(lengths, 80)
    (got,), (expected,) = model(inputs), model.reference(inputs)
    assert np.std(got - expected) < [1e-5, 0.02, 0.08][seed % 3] * np.std(expected)
    alone = _native.Model(*_native.compact(model.json(), model.weights), 5)
    for i, length in enumerate(lengths):
        assert_array_equal(alone.run([array[i : i + 1, :length] for array in inputs])[0][0], got[i])


@pytest.mark.parametrize("mask", [{"kind": "multiply", "value": 0.5}, {"kind": "select", "value": 1}])
def test_the_key_bias_counts_in_a_folded_layer_where_the_softmax_does_not_cancel_it(mask):
    model = first_row_alone(with_window(mask | {"formula": KEEP}))
    assert_matches(model, model.inputs([9, 4, 0]))


def test_a_key_whose_score_beats_its_mask_still_counts_in_a_folded_layer():
    model = first_row_alone(Described())
    model.description["layers"][-1]["attention"]["scale"] = 1e5
    inputs = model.inputs([2, 1, 3], 40)
    assert_matches(model, inputs)
    assert rows_computed(model, inputs) > inputs[1].size


def with_window(mask):
    model = Described()
    model.description["embeddings"]["lookups"].pop()
    model.description["masks"] = [mask]
    return model


@pytest.mark.parametrize("mask", [windowed(PADDING, 1, before=4, after=4), windowed(PADDING, 1, after=0)])
def test_a_query_whose_keys_are_all_masked_attends_to_every_key(mask):
    model = with_window(mask)
    inputs = model.inputs([70, 20, 0])
    inputs[1][0, :30] = 0
    assert_matches(model, inputs)


@pytest.mark.parametrize("large", ["query", "relative keys", "relative queries", "rotary", "key_norm", "bias"])
@pytest.mark.parametrize("left_out", ["dropped", "skipped"])
def test_a_key_whose_score_beats_its_mask_still_counts(large, left_out):
    mask = {"kind": "add", "value": -1e4, "formula": op("subtract", 1, KEEP)}
    model = with_window(mask if left_out == "dropped" else windowed(mask, 1, before=2, after=2))
    layer = model.layer()
    attention, far = layer["attention"], op("equal", DISTANCE, 40)
    if large == "query":
        attention["scale"] = 1e5
    elif large == "bias":
        model.description["masks"].append({"kind": "add", "value": 2e4, "formula": far})
        attention["masks"].append(1)
    elif large == "key_norm":
        attention["key_norm"] = {"epsilon": 0, "scale": model.view(3, 5, mean=1e5)}
    elif large == "rotary":
        attention["rotary"] = {
            "layout": "halves",
            "size": 4,
            "rows": 60,
            "cos": model.view(60, 2),
            "sin": model.view(60, 2),
        }
        table = model.weights[-1]
        (table if table.shape == (60, 2) else table.T)[55] = 1e6
    else:
        table = {"weight": len(model.weights), "offset": 0, "strides": [5, 0, 1]}
        model.weights.append(np.float32([np.zeros(5), model.random.normal(0, 1e5, 5)]))
        attention["relative"] = {"rows": 2, large.split()[1]: {"table": table, "index": far, "scale": 1}}
    model.description |= {"layers": [layer], "rows": {"masks": [op("less", KEY, 20)]}}
    inputs = model.inputs([60])
    inputs[1][:, 25:] = left_out == "skipped"
    (expected,) = model.reference(inputs)
    assert_allclose(model(inputs)[0][:, :20], expected[:, :20], atol=1e-3)
    model.description["masks"][0]["value"] = LOWEST
    assert np.abs(model.reference(inputs)[0] - expected)[:, :20].max() > 0.1


def test_skip_padding_finds_the_padding_under_a_window():
    model = with_window(windowed(PADDING, 1, before=4, after=4))
    model.description["settings"]["skip_padding"] = True
    inputs = model.inputs([50, 20])
    assert_matches(model, inputs, inputs[1])
    assert rows_computed(model, inputs) == 70


def test_a_window_takes_memory_linear_in_the_length():
    model = with_window(windowed(PADDING, 1, before=8, after=8))
    model.description["rows"] = {"masks": [KEEP]}
    inputs = model.inputs([32000], 32768)  # a mask over queries and keys would be 4 GiB
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (got,) = model(inputs)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 << 10
    (expected,) = model.reference([array[:, 31900:32000] for array in inputs])
    assert_allclose(got[:, 31916:32000], expected[:, 16:], atol=3e-5)


def test_layers_that_differ_only_in_what_is_folded_share_no_packing():
    model = Described()
    plain, scale = model.layer(), model.view(20, mean=1)
    model.description["layers"] = [
        plain,
        *(plain | {name: plain[name] | {"layer_scale": scale}} for name in plain),
        plain
        | {"attention": plain["attention"] | {"norm_after": plain["attention"]["norm_after"] | {"scale_offset": 1}}},
    ]
    model.description["masks"] = [PADDING]
    assert_matches(model, model.inputs())


def test_a_gated_layer_is_calibrated(tmp_path):
    model = Described(quantization=True)
    for layer in model.description["layers"]:
        layer["feed_forward"]["gate"] = model.dense([20], [70])
        for name in ("gate", "up"):  # a large mean, which only calibration takes out
            model.weights[layer["feed_forward"][name]["bias"]["weight"]][:5] = 20
        down = layer["feed_forward"]["down"]["kernel"]
        kernel = model.weights[down["weight"]]
        (kernel if kernel.shape == (70, 20) else kernel.T)[:5] /= 20
    inputs = model.inputs([40] * 8)
    (expected,), (plain,) = model.reference(inputs), model(inputs)
    model.description["calibration"] = {"record_into": str(tmp_path / "seen")}
    ops.described_bert_op(inputs, model.weights, model.json())
    seen = tf.train.Features.FromString((tmp_path / "seen").read_bytes()).feature
    key = _native.fingerprint(model.json(), model.weights)
    model.description["calibration"] = {
        f"{name}s": base64.b64encode(np.float32(seen[f"{key}/{name}"].float_list.value).tobytes()).decode()
        for name in ("mean", "deviation")
    }
    assert np.std(model(inputs)[0] - expected) < 0.7 * np.std(plain - expected)


@pytest.mark.parametrize("feature", ["rotary", "relative"])
def test_an_input_that_is_too_long_for_a_table_is_refused(feature):
    model = Described()
    model.description["layers"][1]["attention"][feature] = {
        "rotary": {"layout": "halves", "size": 2, "rows": 6, "cos": model.view(6, 1), "sin": model.view(6, 1)},
        "relative": {"rows": 6, "keys": {"table": model.view(6, 3, 5), "index": op("abs", DISTANCE), "scale": 1}},
    }[feature]
    assert_matches(model, model.inputs([6]))
    with pytest.raises(ValueError, match=r"rotary positions for 6|index 6 is not in \[0, 6\)"):
        model(model.inputs([7]))
