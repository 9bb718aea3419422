"""Telling from a model's config and source that its layers are alike, whatever their number."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_COUNT = re.compile(r"num_hidden_layers|n_layers?|num_layers")
_INDEX = re.compile(r"(layer|block)_?(idx|id|index|number|num)")
_ONLY_VALUES = ("_init_weights", "_reorder_cache")


def per_layer_lists(config: PretrainedConfig) -> list[str] | None:
    """Return the settings with an entry for each layer, or ``None`` if the layers may differ."""
    count = config.num_hidden_layers
    lists = {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, list | tuple) and len(value) == count
    }
    differ = any(entry != value[0] for value in lists.values() for entry in value)
    varies = any("per_layer" in name and value for name, value in vars(config).items())
    return None if differ or varies or config.sub_configs else list(lists)


def ignores_depth(model: nn.Module) -> bool:
    """Return whether the model's code only counts its layers and passes their numbers on."""
    files = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    own = [name for name in files if name.startswith("transformers.models.")]
    stock = all(
        name.startswith(("transformers.", "torch.", "builtins", "abc", "typing")) for name in files
    )
    return stock and all(map(_module_ignores_depth, own))


@functools.cache
def _module_ignores_depth(name: str) -> bool:
    tree = ast.parse(inspect.getsource(sys.modules[name]))
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return all(f.name in _ONLY_VALUES or _function_ignores_depth(f) for f in functions)


def _function_ignores_depth(function: ast.FunctionDef) -> bool:
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    counters = set()
    for loop in parents:
        if isinstance(loop, ast.For | ast.comprehension) and isinstance(loop.iter, ast.Call):
            over = ast.unparse(loop.iter)
            if re.match(r"(range|enumerate)\(.*(layer|block|self\.h\b)", over):
                counters.add(ast.unparse(getattr(loop.target, "elts", [loop.target])[0]))
    for node, parent in parents.items():
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        if isinstance(node, ast.Call) and re.match(
            r"len\(self\.\S*(layers?|blocks|h)\)", ast.unparse(node)
        ):
            return False
        if not isinstance(getattr(node, "ctx", None), ast.Load):
            continue
        if _COUNT.fullmatch(name) and not _only_counts(parent):
            return False
        if (name in counters or _INDEX.fullmatch(name)) and not _only_passes_on(node, parent):
            return False
    return True


def _only_counts(parent: ast.AST) -> bool:
    """Return whether this is ``range(count)`` or ``layers[:count]``."""
    is_range = isinstance(parent, ast.Call) and ast.unparse(parent.func) == "range"
    return isinstance(parent, ast.Slice) or is_range


def _only_passes_on(index: ast.AST, parent: ast.AST) -> bool:
    """Return whether a layer's number is an argument, a subscript, or stored under a like name."""
    if isinstance(parent, ast.Assign):
        return all(_INDEX.fullmatch(ast.unparse(t).rpartition(".")[2]) for t in parent.targets)
    if isinstance(parent, ast.keyword):
        return bool(_INDEX.fullmatch(parent.arg or ""))
    if isinstance(parent, ast.Compare):
        return all(isinstance(operator, ast.Is | ast.IsNot) for operator in parent.ops)
    if isinstance(parent, ast.Call):
        return ast.unparse(parent.func) not in ("range", "min", "max", "int", "float", "str")
    return isinstance(parent, ast.Subscript) and parent.slice is index
