"""Saves `compute(weight, ids, mask) -> outputs` in each of the forms that a model takes."""

import zlib

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
INPUTS = ("ids", "mask")


def initial_value(name, *shape, seed=0):
    random = np.random.default_rng([zlib.crc32(name.encode()), seed])
    return random.normal("gamma" in name, 0.3, shape).astype(np.float32)


def _made_once(make):
    made = {}

    def weight(name, *shape):
        if name not in made:
            made[name] = make(name, initial_value(name, *shape))
        return made[name]

    return weight


def _build(compute, make_weight, shape):
    inputs = {name: v1.placeholder(tf.int32, shape, name) for name in INPUTS}
    outputs = compute(_made_once(make_weight), **inputs)
    return inputs, {name: tf.identity(tensor, name) for name, tensor in outputs.items()}


def frozen_graph(compute, shape=(None, None)):
    with tf.Graph().as_default() as graph:
        _, outputs = _build(compute, lambda name, value: tf.constant(value, name=name), shape)
    return v1.graph_util.extract_sub_graph(graph.as_graph_def(), [*INPUTS, *outputs])


def save_frozen(compute, folder, shape=(None, None)):
    path = folder / "frozen.pb"
    path.write_bytes(frozen_graph(compute, shape).SerializeToString())
    return path


def save_session(compute, folder, shape=(None, None), **options):
    """As TensorFlow 1 does. `options` go to `get_variable`."""

    def variable(name, value):
        return tf.convert_to_tensor(v1.get_variable(name, initializer=value, **{"use_resource": False} | options))

    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = _build(compute, variable, shape)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "session"), inputs, outputs)
    return folder / "session"


def module_of(compute, shape=(None, None), **options):
    """A module with `weights` by name, and `serve`, which calls a function of its own. `options` go to that one."""
    module = tf.Module()
    module.weights = {}

    def variable(name, value):
        with tf.init_scope():
            module.weights[name] = tf.Variable(value, name=name)
        return module.weights[name]

    weight = _made_once(variable)
    module.inner = tf.function(lambda ids, mask: compute(weight, ids, mask), autograph=False, **options)
    specs = [tf.TensorSpec(shape, tf.int32, name) for name in INPUTS]
    module.serve = tf.function(lambda ids, mask: module.inner(ids, mask), input_signature=specs, autograph=False)
    module.serve.get_concrete_function()
    return module


def save_module(compute, folder, shape=(None, None), **options):
    module = module_of(compute, shape, **options)
    tf.saved_model.save(module, str(folder / "module"), signatures=module.serve)
    return folder / "module"
