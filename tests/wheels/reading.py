"""Finds what a name such as `.lora.models:LoRAModelManager.activate_adapter` means, without importing."""

import ast
import functools
import importlib.util

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Source:
    def __init__(self, root, package):
        self.root, self.package = root, package

    def find(self, place):
        """The node that defines it, or None."""
        module, _, path = place.partition(":")
        name, _, member = path.partition(".")
        found = self._in_module(importlib.util.resolve_name(module, self.package), name)
        return found and (self._in_class(*found, member) if member else found[1])

    def _in_module(self, module, name):
        """Follows imports and aliases, and returns the defining module with the node."""
        tree, parent = _parse(self.root, module) or (None, None)
        for node in _statements(tree.body) if tree else ():
            if isinstance(node, (ast.ClassDef, *_FUNCTIONS)) and node.name == name:
                return module, node
            if name in _assigned(node):
                is_alias = isinstance(node.value, ast.Name)
                return (is_alias and self._in_module(module, node.value.id)) or (module, node)
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                wanted = name if alias.name == "*" else alias.name
                if (alias.asname or wanted) == name and (found := self._in_module(origin, wanted)):
                    return found
        return None

    def _in_class(self, module, cls, member):
        for node in getattr(cls, "body", ()):
            is_method = isinstance(node, _FUNCTIONS) and node.name == member
            if is_method and "overload" not in map(ast.unparse, node.decorator_list):
                return node
            if member in _assigned(node):
                return node
        # Only what a method assigns itself, which is all that the gate can see in its code.
        methods = (node for node in getattr(cls, "body", ()) if isinstance(node, _FUNCTIONS))
        for node in (node for method in methods for node in _walk_own(method)):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == member:
                return node
        names = (base.id for base in getattr(cls, "bases", ()) if isinstance(base, ast.Name))
        bases = (self._in_module(module, name) for name in names if name != cls.name)
        aliased = (self._in_class(*base, member) for base in bases if base)
        return next(filter(None, aliased), None)


def parameters(function):
    return {each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)}


def _statements(body):
    """Also those under `if` and `try`, but not the imports that only a type checker follows."""
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            is_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
            kept = [each for each in node.body if not (is_for_types and isinstance(each, ast.ImportFrom))]
            yield from _statements([*kept, *node.orelse])
        else:
            yield node


def _assigned(node):
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", ())
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _walk_own(node):
    for child in ast.iter_child_nodes(node):
        is_only_declared = isinstance(child, ast.AnnAssign) and child.value is None
        if not isinstance(child, _FUNCTIONS) and not is_only_declared:
            yield child
            yield from _walk_own(child)


@functools.lru_cache(maxsize=256)
def _parse(root, module):
    """The module's tree, and the package that its relative imports start from."""
    path = root.joinpath(*module.split("."))
    if (path / "__init__.py").is_file():
        return ast.parse((path / "__init__.py").read_bytes()), module
    if path.with_suffix(".py").is_file():
        return ast.parse(path.with_suffix(".py").read_bytes()), module.rpartition(".")[0]
    return None
