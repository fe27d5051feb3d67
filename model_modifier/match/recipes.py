"""A recipe, checked and compiled, and the node that it puts in the place of a match."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from model_modifier.errors import RefusalError
from model_modifier.graph.body import Node, Tensor
from model_modifier.graph.unsupported import UnsupportedError
from model_modifier.match.files import FORMAT_VERSION
from model_modifier.match.formulas import Compiled, PatternError, compile_pattern
from model_modifier.match.outcomes import Bindings, Captured, SizeOf
from model_modifier.match.recipe_pb2 import Recipe
from model_modifier.model.op_defs import op_def
from model_modifier.normal.emit import FLOAT, Emitter
from model_modifier.shapes.stated import REJECTIONS, inferred_shapes


@dataclass(frozen=True)
class CheckedRecipe:
    source: str
    """Names the recipe in messages."""
    pattern: Compiled
    target: NodeDef
    """Its inputs are the names of captures and lists."""

    def refusal(self, cause: str) -> RefusalError:
        return _refusal(self.source, cause)

    def bound_target(self, bindings: Bindings) -> NodeDef:
        """The target without its inputs. Raises `UnsupportedError` if it needs a size that is not constant."""
        node = NodeDef(op=self.target.op, device=self.target.device)
        for name, attr in self.target.attr.items():
            value = bindings.get(attr.placeholder, bindings.get(SizeOf(attr.placeholder))) if attr.placeholder else attr
            if not isinstance(value, AttrValue | int | float):
                raise UnsupportedError(f"its `{attr.placeholder}` is not known before it runs")
            kind = "f" if isinstance(value, float) else "i"
            node.attr[name].CopyFrom(value if isinstance(value, AttrValue) else AttrValue(**{kind: value}))
        return node

    def emit(self, emitter: Emitter, bindings: Bindings) -> Tensor:
        """The target, reading each capture with its axes in the order in which the pattern declares them."""
        inputs = []
        for name in self.target.input:
            value = bindings.get(name)
            if isinstance(value, Captured):
                inputs.append(emitter.gathered(value.term, value.slots, len(self.pattern.captures[name].size)))
            elif isinstance(value, float):
                inputs.append(emitter.constant(value, FLOAT))
            else:
                raise UnsupportedError(f"it has no tensor for `{name}`")
        node = self.bound_target(bindings)
        _infer_types(node, inputs)
        return emitter.node(node, inputs)

    def validate(self, node: Node) -> None:
        try:
            inferred_shapes(node, [None] * len(node.inputs))
        except REJECTIONS as error:
            raise self.refusal(f"TensorFlow does not accept its target ({str(error)[:500]})") from error


def check_recipe(recipe: Recipe, source: str) -> CheckedRecipe:
    for version in (recipe.format_version, recipe.pattern.format_version):
        if version > FORMAT_VERSION:
            raise RefusalError(f"{source} has format version {version}, not {FORMAT_VERSION}. Upgrade model-modifier.")
        if version < 1:
            raise _refusal(source, f"it needs `format_version: {FORMAT_VERSION}`, and so does its pattern")
    try:
        pattern = compile_pattern(recipe.pattern)
    except PatternError as error:
        raise _refusal(source, str(error)) from error
    target = NodeDef(op=recipe.target.op, device=recipe.target.device, attr=recipe.target.attr)
    if not target.op:
        raise _refusal(source, "its target names no op")
    names = {capture.node: name for name, capture in pattern.captures.items() if capture.node}
    names |= {name: name for name in (*pattern.captures, *pattern.lists)}
    for name in recipe.target.input or pattern.captures:
        if name not in names:
            raise _refusal(
                source, f"its target reads `{name}`, but its pattern captures {_listed([*pattern.captures])}"
            )
        target.input.append(names[name])
    known = {*pattern.captures, *pattern.sizes, *pattern.labels}
    for attr in target.attr.values():
        if attr.HasField("placeholder") and attr.placeholder not in known:
            raise _refusal(source, f"its target needs `{attr.placeholder}`, but its pattern binds {_listed([*known])}")
    return CheckedRecipe(source, pattern, target)


def _refusal(source: str, cause: str) -> RefusalError:
    return RefusalError(f"{source} cannot be used: {cause}. See docs/recipes.md.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(sorted(names)[:40]) or "nothing"


def _infer_types(node: NodeDef, inputs: Sequence[Tensor]) -> None:
    """Fills in the types and counts that follow from the inputs. A list takes those that the others leave."""
    definition = op_def(node.op)
    dtypes = [tensor.dtype for tensor in inputs]
    arguments = list(definition.input_arg) if definition else []
    inferred: dict[str, AttrValue] = {}
    for position, argument in enumerate(arguments):
        is_list = argument.number_attr or argument.type_list_attr
        count = max(len(dtypes) - len(arguments[position + 1 :]), 0) if is_list else 1
        own, dtypes = dtypes[:count], dtypes[count:]
        inferred[argument.number_attr] = AttrValue(i=count)
        inferred[argument.type_list_attr] = AttrValue(list={"type": own})
        if own:
            inferred[argument.type_attr] = AttrValue(type=own[0])
    for name in inferred.keys() - {"", *node.attr}:
        node.attr[name].CopyFrom(inferred[name])
