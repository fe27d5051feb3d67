"""TensorFlow Serving's gRPC API: Predict, GetModelMetadata and GetModelStatus."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from model_modifier_runtime.errors import InputError, RefusalError
from model_modifier_runtime.serve import metrics, model_info
from model_modifier_runtime.serve.messages import CLASSES, PACKAGE
from model_modifier_runtime.serve.proto_tensors import read_tensor, write_tensor
from model_modifier_runtime.serve.service import Service, signature_of
from model_modifier_runtime.serve.status import Status, explain
from model_modifier_runtime.serve.versions import Version
from model_modifier_runtime.signature import DEFAULT_SIGNATURE, Arrays, Signature

Method = Callable[[Service, Any], Awaitable[Any]]


def grpc_server(service: Service, address: str) -> grpc.aio.Server:
    options = {
        "grpc.max_receive_message_length": min(service.limits.max_body_bytes, (1 << 31) - 1),
        "grpc.so_reuseport": 0,  # Otherwise a second server on the port would silently get half of the requests.
    }
    server = grpc.aio.server(options=list(options.items()))
    services: dict[str, dict[str, Method]] = {
        "PredictionService": {"Predict": _predict, "GetModelMetadata": _metadata},
        "ModelService": {"GetModelStatus": _status},
    }
    for name, methods in services.items():
        handlers = {rpc: _handler(service, rpc, method) for rpc, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(f"{PACKAGE}.{name}", handlers)])
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise RefusalError(f"Cannot listen on {address}. Choose another --port, or 0 for no gRPC.") from error
    return server


def _handler(service: Service, rpc: str, method: Method) -> grpc.RpcMethodHandler:
    async def answer(body: bytes, context: grpc.aio.ServicerContext) -> bytes:
        started, status = time.perf_counter(), Status.OK
        try:
            service.authorize(dict(context.invocation_metadata() or ()).get("authorization"))
            response = await method(service, _parse(rpc, body))
            return bytes(response.SerializeToString())
        except asyncio.CancelledError:
            status = Status.ABANDONED
            raise
        except Exception as error:
            status, message = explain(error)
        finally:
            metrics.record(f"grpc_{rpc}", status, started)
        context.set_code(grpc.StatusCode[status.grpc])
        context.set_details(message)
        return b""

    return grpc.unary_unary_rpc_method_handler(answer)


def _parse(rpc: str, body: bytes) -> Any:
    try:
        request = CLASSES[f"{rpc}Request"].FromString(body)
    except DecodeError as error:
        raise InputError(f"The message is not a {rpc}Request.") from error
    if not request.HasField("model_spec"):
        raise InputError("Missing ModelSpec")
    return request


def _number(spec: Any) -> int | None:
    return int(spec.version.value) if spec.HasField("version") else None


def _version(service: Service, spec: Any) -> Version:
    return service.versions.find(spec.name, _number(spec), spec.version_label or None)


async def _predict(service: Service, request: Any) -> Any:
    spec = request.model_spec
    version = _version(service, spec)
    missing = 'Serving signature key "{}" not found.'
    signature = signature_of(version.model, spec.signature_name, Status.NO_SUCH_SIGNATURE, missing)
    names = _output_names(signature, request.output_filter)

    def read() -> Arrays:
        signature.check_names(request.inputs)
        specs = signature.inputs.items()
        return {name: read_tensor(name, request.inputs[name], spec, service.limits) for name, spec in specs}

    def write(outputs: Arrays) -> Any:
        served = {"name": spec.name, "signature_name": spec.signature_name or DEFAULT_SIGNATURE}
        response = CLASSES["PredictResponse"](model_spec=served | {"version": {"value": version.number}})
        for name in names:
            write_tensor(name, outputs[name], response.outputs[name])
        return response

    with service.admitted():
        outputs = await service.predict(signature, await service.compute(request.ByteSize() // 8, read))
        return await service.compute(sum(outputs[name].size for name in names), lambda: write(outputs))


def _output_names(signature: Signature, wanted: Sequence[str]) -> Sequence[str]:
    seen = set()
    for name in wanted:
        if name not in signature.outputs:
            raise InputError(
                f"output tensor alias not found in signature: {name} "
                f"Outputs expected to be in the set {{{','.join(sorted(signature.outputs))}}}."
            )
        if name in seen:
            raise InputError(f"duplicate output tensor alias: {name}")
        seen.add(name)
    return wanted or list(signature.outputs)


async def _metadata(service: Service, request: Any) -> Any:
    if not request.metadata_field:
        raise InputError("GetModelMetadataRequest must specify at least one metadata_field")
    for field in request.metadata_field:
        if field != "signature_def":
            raise InputError(f"Metadata field {field} is not supported")
    version = _version(service, request.model_spec)
    defs = ParseDict(model_info.signature_defs(version.model), CLASSES["SignatureDefMap"](), ignore_unknown_fields=True)
    packed = {"type_url": f"type.googleapis.com/{PACKAGE}.SignatureDefMap", "value": defs.SerializeToString()}
    served = {"name": request.model_spec.name, "version": {"value": version.number}}
    return CLASSES["GetModelMetadataResponse"](model_spec=served, metadata={"signature_def": CLASSES["Any"](**packed)})


async def _status(service: Service, request: Any) -> Any:
    states = service.versions.states_of(request.model_spec.name, _number(request.model_spec))
    return ParseDict(model_info.status(states), CLASSES["GetModelStatusResponse"]())
