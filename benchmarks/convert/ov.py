"""To OpenVINO's IR. int8 is NNCF's post-training quantisation for transformers, which includes SmoothQuant."""

import nncf
import openvino

from benchmarks.convert.source import as_arguments, load_source
from benchmarks.protocol import Conversion


def convert(conversion: Conversion) -> None:
    arguments = as_arguments(conversion.samples[0])
    model = openvino.convert_model(load_source(conversion), example_input=arguments)
    for port, name in zip(model.inputs, arguments, strict=True):
        port.get_tensor().set_names({name})
    if conversion.precision == "int8":
        samples = conversion.samples
        model = nncf.quantize(
            model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples)
        )
    openvino.save_model(model, conversion.destination / "model.xml", compress_to_fp16=False)
