"""Finds what a name such as `.lora.models:LoRAModelManager.activate_adapter` means, without importing."""

import ast
import functools
import importlib.util


class Source:
    def __init__(self, root, package):
        self.root, self.package = root, package

    def has_owner(self, place):
        module, _, path = place.partition(":")
        owner = path.rpartition(".")[0]
        return bool(self.find(f"{module}:{owner}") if owner else _parse(self.root, self._absolute(module)))

    def find(self, place):
        """The node that defines it, or None."""
        module, _, path = place.partition(":")
        name, _, member = path.partition(".")
        found = self._in_module(self._absolute(module), name)
        return found and (self._in_class(*found, member) if member else found[1])

    def _absolute(self, module):
        return importlib.util.resolve_name(module, self.package)

    def _in_module(self, module, name):
        """Follows imports, and returns the defining module with the node."""
        tree, parent = _parse(self.root, module) or (None, None)
        for node in tree.body if tree else ():
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return module, node
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
                    return self._in_module(origin, alias.name)
        return None

    def _in_class(self, module, cls, member):
        for node in cls.body:
            is_it = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == member
            if is_it and "overload" not in map(ast.unparse, node.decorator_list):
                return node
        for node in ast.walk(cls):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == member:
                return node
        bases = (self._in_module(module, base.id) for base in cls.bases if isinstance(base, ast.Name))
        return next(filter(None, (self._in_class(*base, member) for base in bases if base)), None)


def parameters(function):
    return {each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)}


@functools.lru_cache(maxsize=256)
def _parse(root, module):
    """The module's tree, and the package that its relative imports start from."""
    path = root.joinpath(*module.split("."))
    if (path / "__init__.py").is_file():
        return ast.parse((path / "__init__.py").read_bytes()), module
    if path.with_suffix(".py").is_file():
        return ast.parse(path.with_suffix(".py").read_bytes()), module.rpartition(".")[0]
    return None
