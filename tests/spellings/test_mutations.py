import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from model_modifier.errors import RefusalError
from tests.exporters.judge import TOLERANCE, InSession, assert_same_answers, feed
from tests.spellings.checks import fuse, seeds
from tests.spellings.encoder import Encoder, Spelling
from tests.spellings.mutations import MUTATIONS
from tests.spellings.saving import frozen_graph

# Batch, length, heads and head size are all equal, so that a graph with two axes mixed up still runs.
SIZE = 3
SIZES = (SIZE * SIZE, SIZE, SIZE, SIZE * SIZE)
CASES = {"padding": np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1]]), "holes": np.array([[1, 0, 1], [1, 1, 1], [1, 1, 0]])}


def float_shapes(graph_def):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    tensors = {node.name: graph.get_operation_by_name(node.name).outputs[0] for node in graph_def.node}
    return {name: str(tensor.shape) for name, tensor in tensors.items() if tensor.dtype == tf.float32}


def runnable_mutant(graph_def, mutate, chance, path):
    """Draws until the graph still runs and gives numbers of a size for which the tolerance makes sense."""
    shapes = float_shapes(graph_def)
    for position in chance.sample(range(len(graph_def.node)), len(graph_def.node)):
        node = deepcopy(graph_def.node[position])
        if not mutate(node, shapes, chance):
            continue
        mutant = deepcopy(graph_def)
        mutant.node[position].CopyFrom(node)
        path.write_bytes(mutant.SerializeToString())
        try:
            runner = InSession(path)
            results = [result for mask in CASES.values() for result in runner(feed(runner.specs, mask)).values()]
        except (ValueError, tf.errors.OpError):
            continue
        if all(np.all(np.abs(result) < 15) for result in results):
            print(f"{graph_def.node[position]}became\n{node}")
            return runner
    return None


def is_fused(seed, tmp_path):
    """A mutant that is fused must keep its answers."""
    chance = random.Random(seed)
    spelling = replace(Spelling.draw(seed), sizes=SIZES, layers=1 + (seed % 5 == 0))
    print(spelling)
    graph_def = frozen_graph(Encoder(spelling), (SIZE, SIZE) if spelling.static_length else (None, None))
    path = tmp_path / "mutant.pb"
    tmp_path.mkdir()
    attempts = (runnable_mutant(graph_def, mutate, chance, path) for mutate in chance.sample(MUTATIONS, len(MUTATIONS)))
    mutant = next(filter(None, attempts))

    try:
        fused = fuse(path)
    except RefusalError:
        assert not path.with_stem("fused").exists()
        return False
    assert_same_answers(mutant, InSession(fused), CASES, tolerance=TOLERANCE)
    return True


@pytest.mark.parametrize("third", range(3))
def test_mutants_keep_their_answers_or_are_refused(third, tmp_path, no_repairs):
    outcomes = [is_fused(seed, tmp_path / str(seed)) for seed in seeds(60)[third::3]]
    assert 0.3 <= np.mean(outcomes) <= 0.8
