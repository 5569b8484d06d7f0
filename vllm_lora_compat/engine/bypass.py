"""Finds modules whose weights a model reads without calling the module, as fused GPU paths do."""

import ast
import functools
import inspect
import re
import textwrap

from torch import nn

_SET_UP = re.compile(r"__init__|.*load.*|.*weights.*|_?init_.*|get_(input|output)_embeddings|extra_repr")


def is_bypassed(model: nn.Module, path: str, is_norm: bool = False) -> bool:
    """A norm counts once it is handed to a function. A linear layer is handed on to pick a format."""
    *parents, leaf = path.split(".")
    if leaf.isdigit():
        return False
    owners = (
        model.get_submodule(".".join(parents[:depth])) for depth in {len(parents), max(len(parents) - 1, 0)}
    )
    return any(leaf in _read_directly(cls, is_norm) for owner in owners for cls in type(owner).__mro__)


@functools.cache
def _read_directly(cls: type, or_handed_on: bool) -> frozenset[str]:
    """The attributes whose weight a class's methods read."""
    if cls.__module__.startswith(("torch.", "builtins", "typing", "transformers.modeling_utils")):
        return frozenset()
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):
        return frozenset()
    methods = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and not _SET_UP.fullmatch(n.name))
    nodes = [node for method in methods for node in ast.walk(method)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    only_described = {id(node.value) for node in attributes if node.attr in ("dtype", "device", "shape")}
    used = [node.value for node in attributes if node.attr == "weight" and id(node) not in only_described]
    for call in (node for node in nodes if or_handed_on and isinstance(node, ast.Call)):
        if not (isinstance(call.func, ast.Name) and call.func.id in ("isinstance", "hasattr", "getattr")):
            used += [*call.args, *(keyword.value for keyword in call.keywords)]
    return frozenset(node.attr for node in used if isinstance(node, ast.Attribute))
