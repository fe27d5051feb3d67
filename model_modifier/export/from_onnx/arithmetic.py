"""The rules for ONNX's ops that compute."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from model_modifier.export.from_onnx.values import ConversionError, Node, Size, Value, is_same

ELEMENTWISE: dict[str, Callable[..., tf.Tensor]] = {
    "Abs": tf.abs,
    "Add": tf.add,
    "And": tf.logical_and,
    "Ceil": tf.math.ceil,
    "Cos": tf.cos,
    "Div": lambda x, y: tf.truncatediv(x, y) if x.dtype.is_integer else x / y,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Floor": tf.floor,
    "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal,
    "IsNaN": tf.math.is_nan,
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Log": tf.math.log,
    "Max": lambda *operands: functools.reduce(tf.maximum, operands),
    "Min": lambda *operands: functools.reduce(tf.minimum, operands),
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Or": tf.logical_or,
    "Relu": tf.nn.relu,
    "Round": tf.round,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Softplus": tf.math.softplus,
    "Sqrt": tf.sqrt,
    "Sub": tf.subtract,
    "Sum": lambda *operands: functools.reduce(tf.add, operands),
    "Tanh": tf.tanh,
    "Where": tf.where,
    "Xor": tf.not_equal,
}
_REDUCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "ReduceL2": lambda x, axes, keepdims: tf.sqrt(tf.reduce_sum(tf.square(x), axes, keepdims)),
    "ReduceMax": tf.reduce_max,
    "ReduceMean": tf.reduce_mean,
    "ReduceMin": tf.reduce_min,
    "ReduceProd": tf.reduce_prod,
    "ReduceSum": tf.reduce_sum,
}
# For each op, the scalar that leaves the other operand as it is, and where it may stand.
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,)), "And": (True, (0, 1))}


def _elementwise(node: Node) -> Value:
    neutral, positions = _NEUTRAL.get(node.op, (None, ()))
    for position in positions:
        if _scalar(node.inputs[position]) == neutral:
            return node.inputs[1 - position]
    result = ELEMENTWISE[node.op](*node.tensors())
    if tf.is_symbolic_tensor(result) and result.shape.rank:
        shapes = (reversed(node.scope.known_shape(value)) for value in node.inputs)
        node.scope.declare(result, [*map(_common_size, itertools.zip_longest(*shapes, fillvalue=1))][::-1])
    return result


def _common_size(sizes: tuple[Size | None, ...]) -> Size | None:
    first, *others = [size for size in sizes if not is_same(size, 1)] or [1]
    return first if all(is_same(first, size) for size in others) else None


def _scalar(value: Value) -> Any:
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else None


def _power(node: Node) -> tf.Tensor:
    base = node.tensor()
    return tf.square(base) if _scalar(node.inputs[1]) == 2 else tf.pow(base, tf.cast(node.tensor(1), base.dtype))


def _reciprocal(node: Node) -> tf.Tensor:
    x = node.tensor()
    is_root = tf.is_symbolic_tensor(x) and x.op.type == "Sqrt"
    return tf.math.rsqrt(x.op.inputs[0]) if is_root else tf.math.reciprocal(x)


def _clip(node: Node) -> tf.Tensor:
    x = tf.maximum(node.tensor(), node.tensor(1)) if node.has(1) else node.tensor()
    return tf.minimum(x, node.tensor(2)) if node.has(2) else x


def _is_infinite(node: Node) -> tf.Tensor:
    x = node.tensor()
    if node.attributes.get("detect_negative", 1) == node.attributes.get("detect_positive", 1) == 1:
        return tf.math.is_inf(x)
    return tf.equal(x, np.inf if node.attributes.get("detect_positive", 1) else -np.inf)


def _reduce(node: Node) -> Value:
    axes = node.constants(1, "axes") or None
    if axes is None and node.attributes.get("noop_with_empty_axes"):
        return node.inputs[0]
    return _REDUCTIONS[node.op](node.tensor(), axes, bool(node.attributes.get("keepdims", 1)))


def _argmax(node: Node) -> tf.Tensor:
    if node.attributes.get("select_last_index"):
        raise ConversionError("it selects the last of equal values")
    axis = node.attributes.get("axis", 0)
    position = tf.argmax(node.tensor(), axis, tf.int32)
    return tf.expand_dims(position, axis) if node.attributes.get("keepdims", 1) else position


def _cumulative_sum(node: Node) -> tf.Tensor:
    options = {name: bool(node.attributes.get(name)) for name in ("exclusive", "reverse")}
    return tf.cumsum(node.tensor(), node.sizes(1)[0], **options)


def _softmax(node: Node) -> tf.Tensor:
    axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1) % node.rank()
    if axis == node.rank() - 1:
        axis = -1
    elif node.opset < 13:
        raise ConversionError("it normalises several axes at once")
    return (tf.nn.softmax if node.op == "Softmax" else tf.nn.log_softmax)(node.tensor(), axis)


def _matmul(node: Node) -> tf.Tensor:
    if node.rank(1) == 1:
        return tf.tensordot(*node.tensors(), 1)
    if node.rank(0) == 1:
        return tf.linalg.matvec(node.tensor(1), node.tensor(0), transpose_a=True)
    return tf.matmul(*node.tensors())


def _gemm(node: Node) -> tf.Tensor:
    def scaled(x: tf.Tensor, name: str) -> tf.Tensor:
        return x if node.attributes.get(name, 1) == 1 else x * node.attributes[name]

    transposes = (bool(node.attributes.get(name)) for name in ("transA", "transB"))
    product = scaled(tf.matmul(node.tensor(0), node.tensor(1), *transposes), "alpha")
    return product + scaled(node.tensor(2), "beta") if node.has(2) else product


def _norm(node: Node) -> tf.Tensor:
    """A layer norm or an RMS norm."""
    x, epsilon = node.tensor(), node.attributes.get("epsilon", 1e-5)
    axes = list(range(node.attributes.get("axis", -1) % node.rank(), node.rank()))
    if node.op == "RMSNormalization":
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), axes, keepdims=True) + epsilon) * node.tensor(1)
    scaled = _standardized(x, axes, epsilon) * node.tensor(1)
    return scaled + node.tensor(2) if node.has(2) else scaled


def _channel_norm(node: Node) -> tf.Tensor:
    """An instance norm, or a batch norm for inference. The channels are axis 1."""
    x, epsilon = node.tensor(), node.attributes.get("epsilon", 1e-5)
    scale, shift, *statistics = (tf.reshape(vector, [-1] + [1] * (node.rank() - 2)) for vector in node.tensors()[1:])
    if node.attributes.get("training_mode"):
        raise ConversionError("it was exported for training")
    if statistics:
        return tf.nn.batch_normalization(x, *statistics, shift, scale, epsilon)
    return _standardized(x, list(range(2, node.rank())), epsilon) * scale + shift


def _standardized(x: tf.Tensor, axes: list[int], epsilon: float) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + epsilon)


def _convolution(node: Node) -> tf.Tensor:
    """ONNX has the channels first. TensorFlow's CPU kernels have them last."""
    if node.attributes.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise ConversionError("it pads automatically")
    spatial = list(range(2, node.rank()))
    x = tf.transpose(node.tensor(), [0, *spatial, 1])
    if any(pads := node.attributes.get("pads", [])):
        x = tf.pad(x, [(0, 0), *zip(pads[: len(spatial)], pads[len(spatial) :], strict=True), (0, 0)])
    kernel = tf.transpose(node.tensor(1), [*spatial, 1, 0])
    y = tf.nn.convolution(x, kernel, node.attributes.get("strides"), dilations=node.attributes.get("dilations"))
    y = y + node.tensor(2) if node.has(2) else y
    return tf.transpose(y, [0, node.rank() - 1, *range(1, node.rank() - 1)])


RULES: dict[str, Callable[[Node], Value]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "ArgMax": _argmax,
    "BatchNormalization": _channel_norm,
    "Cast": lambda node: tf.cast(node.tensor(), node.attributes["to"]),
    "Clip": _clip,
    "Conv": _convolution,
    "CumSum": _cumulative_sum,
    "Einsum": lambda node: tf.einsum(node.attributes["equation"].decode(), *node.tensors()),
    "Gelu": lambda node: tf.nn.gelu(node.tensor(), approximate=node.attributes.get("approximate") == b"tanh"),
    "Gemm": _gemm,
    "InstanceNormalization": _channel_norm,
    "IsInf": _is_infinite,
    "LayerNormalization": _norm,
    "LeakyRelu": lambda node: tf.nn.leaky_relu(node.tensor(), node.attributes.get("alpha", 0.01)),
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "Mod": lambda node: (tf.truncatemod if node.attributes.get("fmod") else tf.math.floormod)(*node.tensors()),
    "Pow": _power,
    "Reciprocal": _reciprocal,
    "RMSNormalization": _norm,
    "Softmax": _softmax,
}
