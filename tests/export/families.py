"""Small models of the families that come in through ONNX. Using them needs no PyTorch.

`python -m tests.export.families` makes their archives again, and needs what the exporter's route `pytorch` does.
"""

import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from model_modifier import hub
from model_modifier.export.onnx_routes import trace
from model_modifier.export.plan import Plan
from model_modifier.export.pytorch import run_with_pytorch
from model_modifier.model import read_model
from tests.fixtures.archives import unpack

FIXTURES = Path(__file__).parents[1] / "fixtures"
_ARCHIVES = set(FIXTURES.glob("onnx_*.tar.xz")) - set(FIXTURES.glob("onnx_tf_*"))  # those are SavedModels from onnx-tf
FAMILIES = sorted(file.name.removeprefix("onnx_").removesuffix(".tar.xz") for file in _ARCHIVES)


def export_family(name, folder, pooling=None, route="onnx"):
    """Returns the export, a padded batch of inputs, and PyTorch's last hidden state for it.

    The route `keras` also works, for the families that `transformers` has TensorFlow classes of.
    """
    source = unpack(f"onnx_{name}", folder)
    inputs = dict(np.load(source / "expected.npz"))
    hidden = inputs.pop("last_hidden_state")
    export = hub.export(source, folder / name, hub.Variant(pooling=pooling, route=route))
    if "token_type_ids" in read_model(export).graphs[0].signatures["serving_default"].inputs:
        inputs.setdefault("token_type_ids", np.zeros_like(inputs["input_ids"]))
    return export, inputs, hidden


def write_archive(source):
    with tempfile.TemporaryDirectory() as scratch:
        trace(Plan(hub.Source.find(source), hub.Variant()), Path(scratch))
        files = [*sorted(source.iterdir()), *sorted(Path(scratch).glob("model.onnx*"))]
        with tarfile.open(FIXTURES / f"onnx_{source.name}.tar.xz", "w:xz") as archive:
            for file in files:
                entry = tarfile.TarInfo(file.name)
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as models:
        run_with_pytorch(FIXTURES / "save_small_models.py", models)
        for model in sorted(Path(models).iterdir()):
            write_archive(model)
