"""To the ONNX folder that Infinity serves, through Optimum's exporter and ONNX Runtime's transformer optimiser."""

import onnx
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import main_export

from benchmarks.protocol import Conversion


def convert(conversion: Conversion) -> None:
    folder = conversion.destination
    main_export(conversion.source, folder, "feature-extraction", optimize="O2", library_name="transformers")
    if conversion.precision == "int8":
        path, options = folder / "model.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=options)
