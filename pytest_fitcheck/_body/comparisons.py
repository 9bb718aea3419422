"""Finding the lines from which the operands of a function's comparisons may get their values.

A guessed number is a plain float or int once it is in Python. These lines let ``rewritten.py``
tell that a comparison hangs on one, so that the judge can have it come out the other way too.
"""

from __future__ import annotations

import ast
from collections import defaultdict

_COMPOUND = (ast.For, ast.AsyncFor, ast.comprehension)


class Origins:
    """What flows into each name of one function, whatever the order of its statements."""

    def __init__(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._given: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(function):
            if isinstance(node, ast.Assign):
                self._give(node.targets, node.value)
            elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
                self._give([node.target], node.value)
            elif isinstance(node, _COMPOUND):
                self._give([node.target], node.iter)
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                owners = [call.func.value] if isinstance(call.func, ast.Attribute) else []
                for argument in call.args:  # as in losses.append(loss)
                    self._give(owners, argument)

    def lines_of(self, expression: ast.expr) -> tuple[int, ...]:
        """Return the lines of the calls whose results may reach an expression."""
        lines: set[int] = set()
        waiting, seen = [expression], set()
        while waiting:
            for node in ast.walk(waiting.pop()):
                if isinstance(node, ast.Call) and hasattr(node, "lineno"):
                    lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
                elif (name := _name_of(node)) and name not in seen:
                    seen.add(name)
                    waiting += self._given.get(name, [])
        return tuple(sorted(lines))

    def _give(self, targets: list[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                self._give(target.elts, value)
            elif isinstance(target, ast.Subscript | ast.Starred):
                self._give([target.value], value)
            elif name := _name_of(target):
                self._given[name].append(value)


def _name_of(node: ast.AST) -> str | None:
    """Return ``a`` or ``a.b`` for a variable or an attribute of one."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
