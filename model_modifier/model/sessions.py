"""Options for sessions that run a stored graph."""

import tensorflow as tf


def unoptimized_config() -> tf.compat.v1.ConfigProto:
    """Runs a graph as it is written, without TensorFlow's optimisers."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config
