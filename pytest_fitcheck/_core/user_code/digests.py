"""Digests of the parts of a module, so that an edit reruns only the tests that it can affect."""

from __future__ import annotations

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..project import LIBRARIES

ANY_MODULE = "*"
_DYNAMIC_IMPORT = re.compile(rb"import_module|__import__|sys\.modules|importorskip")
_KNOWN = {*LIBRARIES, *sys.stdlib_module_names, "pytest", "numpy", "hypothesis", "packaging"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers")


class Digests(NamedTuple):
    """Made by ``digests_of``."""

    whole: str
    top: str
    """Of all but the bodies of its functions. Whoever imports the module depends on it."""
    effects: str
    """Of the statements by which importing it may change other modules. Empty if it has none."""
    imports: tuple[str, ...]
    """The modules that it names, with a leading dot for each level of a relative import."""


def hashed(data: bytes) -> str:
    """Return a short digest."""
    return hashlib.sha256(data).hexdigest()[:32]


def digests_of(source: bytes, tree: ast.Module | None = None) -> Digests:
    """Return a module's digests, and leave its ``tree`` as it is. Raise what ``ast.parse`` does."""
    tree = tree or ast.parse(source)
    statements = statements_in(tree)
    imports = {name for node in statements for name in _imported_by(node)}
    imports |= {ANY_MODULE} if _DYNAMIC_IMPORT.search(source) else set()
    effects = "".join(map(ast.dump, _effects(tree)))
    bodies = {node: node.body for node in statements if isinstance(node, _FUNCTIONS)}
    for node in bodies:
        node.body = node.body[:1] if ast.get_docstring(node, clean=False) else []
    top = hashed(ast.dump(tree).encode())
    for node, body in bodies.items():
        node.body = body
    return Digests(
        hashed(source), top, effects and hashed(effects.encode()), tuple(sorted(imports))
    )


def statements_in(tree: ast.Module) -> list[ast.stmt]:
    """Return the statements at any depth. ``ast.walk`` would visit ten times as many nodes."""
    found = list(tree.body)
    for node in found:
        found += [each for name in (*_BLOCKS, "cases") for each in getattr(node, name, ())]
    return found


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [each.name for each in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    base, dot = "." * node.level + (node.module or ""), "." if node.module else ""
    return [base, *(base + dot + each.name for each in node.names)]


def _effects(tree: ast.Module) -> list[ast.AST]:
    """Return the parts of a module that reach beyond it, and the definitions that those use."""
    statements = list(_flattened(tree.body))
    sources: dict[str, list[ast.stmt]] = {}
    own: set[str] = set()  # the names through which a call may reach the project's code
    for statement in statements:
        for name, origin in _bound_by(statement):
            sources.setdefault(name, []).append(statement)
            own |= set() if origin in _KNOWN else {name}
    found = [part for statement in statements for part in _reaching_out(statement, own)]
    conditions = (each.test for each in statements if isinstance(each, ast.If))
    found += [*conditions] if found else []
    for part in found:
        used = (each.id for each in ast.walk(part) if isinstance(each, ast.Name))
        found += [each for name in used for each in sources.pop(name, ())]
    return found


def _flattened(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that importing runs, with those of each ``if`` and ``try``."""
    for node in block:
        if isinstance(node, ast.If) and "__main__" in ast.dump(node.test):
            continue
        yield node
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            for name in _BLOCKS:
                yield from _flattened(getattr(node, name, ()))


def _bound_by(node: ast.stmt) -> list[tuple[str, str]]:
    """Return the names that a statement binds, each with the package that it comes from."""
    if isinstance(node, ast.Import):
        packages = [(each.asname, each.name.partition(".")[0]) for each in node.names]
        return [(name or package, package) for name, package in packages]
    if isinstance(node, ast.ImportFrom):
        package = "" if node.level else (node.module or "").partition(".")[0]
        return [(each.asname or each.name, package) for each in node.names]
    if isinstance(node, _DEFINITIONS):
        return [(node.name, "")]
    targets = getattr(node, "targets", None) or [getattr(node, "target", ast.Pass())]
    return [(n.id, "") for each in targets for n in ast.walk(each) if isinstance(n, ast.Name)]


def _reaching_out(node: ast.stmt, own: set[str]) -> list[ast.AST]:
    if isinstance(node, _DEFINITIONS):
        if node.name.startswith("pytest_"):
            return [node]
        is_a_test = "test" in node.name.lower()
        registers = [each for each in node.decorator_list if _root(each) in own and not is_a_test]
        return [*registers, ast.Constant(node.name)] if registers else []
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = (part for target in targets for part in ast.walk(target))
        changes = any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts)
        calls = any(isinstance(part, ast.Call) and _root(part) in own for part in ast.walk(node))
        return [node] if changes or calls else []
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    inert = (ast.Import, ast.ImportFrom, ast.If, ast.Try, ast.ExceptHandler, ast.Pass)
    return [] if is_text or isinstance(node, inert) else [node]


def _root(node: ast.AST) -> str:
    """Return ``a`` for ``a.b(c)[d]``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return str(getattr(node, "id", ""))
