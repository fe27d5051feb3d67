"""Makes tf-keras's `load_model` run an edited model's graph, without changing anything else that it offers.

`load_model` rebuilds a model from the config of its layers, and ignores the graph. The traced `__call__` cannot stand
in for those layers: it loses implicit masks and casts no input. So the config stays, and the model gains a small object
that points back at it. Once loaded, that object sends plain inference to the model's edited default signature.
"""

import functools
import importlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from model_modifier.model import objects
from model_modifier.model.stored import Graph

_HOOK = "model_modifier_hook"
_TRACE = "_default_save_signature"


def add_loading_hook(graph: Graph) -> None:
    if graph.objects is None:
        return
    nodes = graph.objects.nodes
    if objects.is_keras(nodes[0]) and _HOOK not in objects.children(nodes[0]):
        nodes[0].children.add(local_name=_HOOK, node_id=len(nodes))
        hook = nodes.add(user_object={"identifier": _HOOK, "version": {"producer": 1, "min_consumer": 1}})
        hook.children.add(local_name="model", node_id=0)


def register_loading_hook() -> None:
    load = tf.__internal__.saved_model.load
    version = load.VersionedTypeRegistration(lambda _: _Hook(), 1, 1, 1, setter=_Hook.attach)
    load.register_revived_type(_HOOK, lambda saved: isinstance(saved, _Hook), [version])


class _Hook(tf.__internal__.tracking.AutoTrackable):
    def attach(self, name: str, model: Any) -> None:
        """Keras calls `finalize_state` once it has rebuilt a model. Other loaders run the edited graph anyway."""
        setattr(self, name, model)
        if not hasattr(model, "finalize_state"):
            return

        def finalize_state() -> None:
            del vars(model)["finalize_state"]
            model.finalize_state()
            _Inference(model).install()

        vars(model)["finalize_state"] = finalize_state


class _Inference:
    """Chooses, for each call of a rebuilt model, between its trace and its layers."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._call_layers = model.call
        self._trace = model._serialized_attributes.get(_TRACE)
        self._masks = tf.function(self._trace_layers, reduce_retracing=True)
        self._structure: Any = None
        self._has_masks = self._has_losses = self._has_warned = False

    def install(self) -> None:
        @functools.wraps(self._call_layers.__func__)
        def call(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = self._infer(inputs, args, kwargs)
            if outputs is None:
                return self._call_layers(inputs, *args, **kwargs)
            return outputs

        vars(self._model)["call"] = call.__get__(self._model)
        self._loaded_layers = list(self._model._flatten_layers())
        # The model's own empty attributes are filled by `compile` and `fit`.
        self._loaded_attributes = [
            (layer, name, value)
            for layer in self._loaded_layers
            for name, value in {"call": None, **vars(layer)}.items()
            if not name.startswith("_") and (layer is not self._model or value is not None)
        ]

    @tf.autograph.experimental.do_not_convert
    def _infer(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The trace's outputs as the layers would return them, or None if only the layers can answer."""
        if not _is_plain_inference(args, kwargs):
            return None
        if self._trace is None:
            return self._decline("it was saved without traces")
        if edit := self._edit():
            return self._decline(f"{edit} changed after loading")
        if (conformed := self._conformed(inputs)) is None:
            return self._decline("the inputs differ in shape, type or mask from those that it was saved with")
        masks = self._masks(conformed) if self._structure is None or self._has_masks else []
        if self._has_losses:
            return self._decline("its layers add losses, which its trace does not return")
        answers = self._trace._call_flat(tf.nest.flatten(conformed), self._trace.captured_inputs)
        utilities = importlib.import_module("tf_keras.src.engine.compile_utils")
        names = self._model.output_names or utilities.create_pseudo_output_names(self._structure)
        outputs = [answers[name] for name in names]
        for output, mask in zip(outputs, masks, strict=False):
            output._keras_mask = mask
        return tf.nest.pack_sequence_as(self._structure, outputs)

    def _edit(self) -> str | None:
        if list(self._model._flatten_layers()) != self._loaded_layers:
            return "its list of layers"
        for layer, name, value in self._loaded_attributes:
            if vars(layer).get(name) is not value:
                return f"{layer.name}.{name}"
        return None

    def _conformed(self, inputs: Any) -> Any:
        """The inputs as the trace takes them. A functional model maps names to inputs and casts them."""
        args, kwargs = self._trace.structured_input_signature
        if len(args) != 1 or kwargs or any(mask is not None for mask in _masks_of(inputs)):
            return None
        model, specs = self._model, tf.nest.flatten(args[0])
        try:
            if model._is_graph_network:
                given = zip(model._flatten_to_reference_inputs(inputs), model.inputs, strict=True)
                inputs = tf.nest.pack_sequence_as(args[0], [model._conform_to_reference_input(*pair) for pair in given])
            tf.nest.assert_same_structure(args[0], inputs, check_types=False)
        except (TypeError, ValueError):
            return None
        fits = (
            isinstance(x, tf.Tensor) and x.dtype == spec.dtype and x.shape.is_subtype_of(spec.shape)
            for x, spec in zip(tf.nest.flatten(inputs), specs, strict=True)
        )
        return inputs if all(fits) else None

    def _trace_layers(self, inputs: Any) -> list[tf.Tensor | None]:
        """Learns what the trace lacks. Only the outputs' masks are returned, so TensorFlow prunes the rest."""
        earlier_losses = [list(layer._eager_losses) for layer in self._loaded_layers]
        outputs = self._call_layers(inputs)
        for layer, losses in zip(self._loaded_layers, earlier_losses, strict=True):
            self._has_losses |= len(layer._eager_losses) > len(losses)
            layer._eager_losses[:] = losses
        self._structure = tf.nest.map_structure(lambda _: 0, outputs)
        masks = _masks_of(outputs)
        self._has_masks = any(mask is not None for mask in masks)
        return masks

    def _decline(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            tf.get_logger().warning("%s runs its original Keras layers, unfused: %s.", self._model.name, cause)


def _is_plain_inference(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """No training, no mask, no other argument, and no gradient tape."""
    others = {name: value for name, value in kwargs.items() if name != "training" or value is not False}
    return all(value is None for value in tf.nest.flatten([args, others])) and not record.could_possibly_record()


def _masks_of(tensors: Any) -> list[tf.Tensor | None]:
    return [getattr(tensor, "_keras_mask", None) for tensor in tf.nest.flatten(tensors)]
