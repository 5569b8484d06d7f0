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
    return any(path.rpartition(".")[2] in _read_directly(cls, is_norm) for cls in _users(model, path))


def other_forwards(model: nn.Module, path: str) -> frozenset[str]:
    """The methods, such as `forward_native`, that the model calls in place of the module itself."""
    leaf = path.rpartition(".")[2]
    return frozenset(name for cls in _users(model, path) for owner, name in _forwards(cls) if owner == leaf)


def _users(model: nn.Module, path: str) -> list[type]:
    *parents, leaf = path.split(".")
    depths = () if leaf.isdigit() else {len(parents), max(len(parents) - 1, 0)}
    return [cls for depth in depths for cls in type(model.get_submodule(".".join(parents[:depth]))).__mro__]


def _running_code(cls: type) -> list[ast.AST]:
    if cls.__module__.startswith(("torch.", "builtins", "typing", "transformers.modeling_utils")):
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):
        return []
    methods = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and not _SET_UP.fullmatch(n.name))
    return [node for method in methods for node in ast.walk(method)]


@functools.cache
def _forwards(cls: type) -> frozenset[tuple[str, str]]:
    named = (n for n in _running_code(cls) if isinstance(n, ast.Attribute) and n.attr.startswith("forward_"))
    return frozenset((node.value.attr, node.attr) for node in named if isinstance(node.value, ast.Attribute))


@functools.cache
def _read_directly(cls: type, or_handed_on: bool) -> frozenset[str]:
    """The attributes whose weight a class's methods read."""
    nodes = _running_code(cls)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    only_described = {id(node.value) for node in attributes if node.attr in ("dtype", "device", "shape")}
    used = [node.value for node in attributes if node.attr == "weight" and id(node) not in only_described]
    for call in (node for node in nodes if or_handed_on and isinstance(node, ast.Call)):
        if not (isinstance(call.func, ast.Name) and call.func.id in ("isinstance", "hasattr", "getattr")):
            used += [*call.args, *(keyword.value for keyword in call.keywords)]
    return frozenset(node.attr for node in used if isinstance(node, ast.Attribute))
