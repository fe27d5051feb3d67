"""Small changes to one node of a frozen graph. Each returns whether it applied to the node."""

import numpy as np
import tensorflow as tf

LIKE_OPS = (
    ("AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SquaredDifference"),
    ("Tanh", "Sigmoid", "Erf", "Erfc", "Relu", "Relu6", "Square", "Sqrt", "Rsqrt", "Neg", "Abs", "Identity"),
    ("Mean", "Sum", "Max"),
    ("Softmax", "LogSoftmax", "Sigmoid"),
    ("Greater", "GreaterEqual", "Less", "LessEqual"),
    ("Equal", "NotEqual"),
)


def other_op(node, shapes, chance):
    family = next((family for family in LIKE_OPS if node.op in family), None)
    if family:
        node.op = chance.choice([op for op in family if op != node.op])
    return bool(family)


def other_constant(node, shapes, chance):
    value = _small_constant(node, tf.float32)
    if value is not None:
        _set_constant(node, value * chance.choice([-1, 0, 0.5, 1.1, 2]) + chance.choice([0, 0, 0.1]))
    return value is not None


def other_axis(node, shapes, chance):
    """Changes an axis, a permutation, a shape or the bounds of a slice."""
    value = _small_constant(node, tf.int32)
    if value is None or not value.size:
        return False
    flat = value.flatten()
    first, second = chance.randrange(flat.size), chance.randrange(flat.size)
    if flat[first] == flat[second]:
        flat[first] += chance.choice([-1, 1])
    else:
        flat[[first, second]] = flat[[second, first]]
    _set_constant(node, flat.reshape(value.shape))
    return True


def other_attribute(node, shapes, chance):
    if node.op == "Einsum":
        letters = list(node.attr["equation"].s.decode())
        pairs = [i for i in range(len(letters) - 1) if letters[i].isalpha() and letters[i + 1].isalpha()]
        if pairs:
            i = chance.choice(pairs)
            letters[i : i + 2] = letters[i + 1], letters[i]
            node.attr["equation"].s = "".join(letters).encode()
        return bool(pairs)
    flags = sorted({"transpose_a", "transpose_b", "adj_x", "adj_y", "keep_dims", "is_training"} & set(node.attr))
    if flags:
        flag = node.attr[chance.choice(flags)]
        flag.b = not flag.b
    return bool(flags)


def swapped_operands(node, shapes, chance):
    applies = node.op in ("Sub", "RealDiv", "SelectV2", "MatMul", "BatchMatMulV2", "Einsum", "Pack")
    if applies and len(node.input) > 1:
        node.input[-1], node.input[-2] = node.input[-2], node.input[-1]
    return applies


def other_source(node, shapes, chance):
    """Reads an earlier tensor of the same shape, as a wrong residual would."""
    positions = [i for i, tensor in enumerate(node.input) if tensor in shapes]
    if not positions or node.name not in shapes:
        return False
    position = chance.choice(positions)
    earlier = list(shapes)[: list(shapes).index(node.name)]
    alike = [name for name in earlier if shapes[name] == shapes[node.input[position]] and name != node.input[position]]
    if alike:
        node.input[position] = chance.choice(alike)
    return bool(alike)


MUTATIONS = (other_op, other_constant, other_axis, other_attribute, swapped_operands, other_source)


def _small_constant(node, dtype):
    if node.op != "Const" or node.attr["dtype"].type != dtype:
        return None
    value = tf.make_ndarray(node.attr["value"].tensor)
    return value if dtype == tf.int32 or value.size == 1 else None


def _set_constant(node, value):
    dtype = tf.as_dtype(node.attr["dtype"].type)
    with np.errstate(over="ignore"):
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.asarray(value, dtype.as_numpy_dtype)))
