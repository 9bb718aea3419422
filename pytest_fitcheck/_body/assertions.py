"""Rewriting the user's code as it is imported, so that a body goes on where values are not real.

Once the body has read a value that is not certain, a failed assertion is counted and passed over.
A loop that waits for an unreal value ends. Each line of a test also reports that it starts,
which tells the line of the peak. A comparison of numbers that are not real may be turned around,
and a table that one is looked up in may give another entry.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._core.user_code.digests import statements_in
from .comparisons import Origins
from .rewritten import COMPARISONS

HOOKS = "__fitcheck__"
"""The name under which rewritten modules find ``rewritten.py``."""
assertion_lines: set[str] = set()
"""The lines of all imported assertions, as ``/path/file.py:12``."""

_ASSERTS = re.compile(r"assert|^fail(Unless|If|$)|^raises$|^warns$|^deprecated_call$", re.I)
_TESTS = re.compile(r"_?test|set_?up", re.I)
# Another function of such a name only makes the dry run more lenient with assertions.
_CLOCKS = re.compile(
    r"(time|perf_counter|monotonic|process_time)(_ns)?|(utc)?now|default_timer|timeit"
    r"|elapsed_time|do_bench|\w+_autorange"
)
# On a card these see workspaces, other processes, kernels and work that is not done yet.
_APPROXIMATE = re.compile(
    r"max_memory_\w+|mem_get_info|memory_(reserved|stats)|profile|query|is_alive"
)
# These compile a function from its source text or its bytecode.
_COMPILERS = ("triton.", "torch.jit.", "numba.", "jax.jit")
_MAY_COMPILE = re.compile(r"jit\b|numba|vectorize|\bscript")
_FIXTURES = {"pytest.fixture", "pytest_asyncio.fixture"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_SLICES = (ast.Slice, ast.Tuple)
_BLOCKS = ("body", "orelse", "finalbody")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def rewrite(tree: ast.Module, path: Path) -> list[str]:
    """Change a module's tree in place, and return its assertions' lines. Each keeps its number."""
    rewriter = _Rewriter(path)
    rewriter.visit(tree)
    ast.fix_missing_locations(tree)
    return rewriter.assertion_lines


def report_calls(tree: ast.Module, path: str) -> None:
    """Have each function report its file as it starts. For one that is compiled, importing does."""

    def report(block: list[ast.stmt], at: int, like: ast.stmt) -> None:
        call = ast.Expr(_call("runs", ast.Constant(path)))
        block.insert(at, ast.fix_missing_locations(ast.copy_location(call, like)))

    for node in statements_in(tree):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if any(_MAY_COMPILE.search(ast.unparse(each)) for each in node.decorator_list):
            report(tree.body, len(tree.body), tree.body[-1])
        else:
            report(node.body, int(ast.get_docstring(node) is not None), node.body[0])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: Path) -> None:
        self.assertion_lines: list[str] = []
        self._path = path
        self._imported: dict[str, str] = {}
        """What each imported name stands for, as ``{"tl": "triton.language"}``."""
        self._origins: Origins | None = None
        """Those of the function being visited, unless the code being visited only checks."""

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self._imported |= {each.asname: each.name for each in node.names if each.asname}
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        for each in node.names:
            self._imported[each.asname or each.name] = f"{node.module}.{each.name}"
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        decorators = [self._full_name(each) for each in node.decorator_list]
        if any(name.startswith(_COMPILERS) for name in decorators):
            return node
        origins = Origins(node)
        if _TESTS.match(node.name) or not _FIXTURES.isdisjoint(decorators):
            docstring = node.body[:1] if ast.get_docstring(node) is not None else []
            node.body = [*docstring, *self._with_line_marks(node.body[len(docstring) :])]
        with self._following(origins):
            return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if isinstance(node.test, ast.Constant):
            return self._passing_over(node, reports_errors=True)
        with self._following(None):
            self.generic_visit(node)
        self._note_assertion(node)
        node.test = ast.copy_location(_call("holds", node.test, self._place(node)), node.test)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if not _calls_assertion(node.value):
            return self.generic_visit(node)
        with self._following(None):
            self.generic_visit(node)
        self._note_assertion(node)
        return self._passing_over(node, reports_errors=_name_of(node.value) == "fail")

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _CLOCKS.fullmatch(_name_of(node)):
            return ast.copy_location(_call("timed", node), node)
        if _APPROXIMATE.fullmatch(_name_of(node)):
            return ast.copy_location(_call("approximate", node), node)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if not isinstance(node.body[-1], ast.Raise):
            return self.generic_visit(node)
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        with self._following(None):
            node.test = self.visit(test)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        names = tuple(type(each).__name__ for each in node.ops)
        is_eager = all(isinstance(each, ast.Name | ast.Constant) for each in node.comparators[1:])
        if not self._origins or not is_eager or not set(names) <= COMPARISONS.keys():
            return self.generic_visit(node)
        lines = self._origins.lines_of(node)
        self.generic_visit(node)
        if not lines and not isinstance(node.ops[0], _ORDERINGS):
            return node
        facts = (str(self._path), node.lineno, node.col_offset, lines, names)
        constant = ast.Constant(facts)  # type: ignore[arg-type]
        return ast.copy_location(_call("compared", constant, node.left, *node.comparators), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        lines = self._origins.lines_of(node.slice) if self._origins else ()
        self.generic_visit(node)
        if not lines or not isinstance(node.ctx, ast.Load) or isinstance(node.slice, _SLICES):
            return node
        constant = ast.Constant((str(self._path), node.lineno, node.col_offset, lines))  # type: ignore[arg-type]
        return ast.copy_location(_call("looked_up", constant, node.value, node.slice), node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        raises_assertion = node.exc and _name_of(node.exc) == "AssertionError"
        return self._passing_over(node, reports_errors=True) if raises_assertion else node

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        contexts = [item.context_expr for item in node.items]
        if any(map(_names_assertion_error, contexts)):
            node.items.append(ast.withitem(_call("expecting_failure")))
        if any(map(_calls_assertion, contexts)):
            return self._passing_over(node, reports_errors=True)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if any(_names_assertion_error(handler.type) for handler in node.handlers if handler.type):
            expecting = ast.With([ast.withitem(_call("expecting_failure"))], node.body)
            node.body = [ast.copy_location(expecting, node)]
        return node

    def visit_While(self, node: ast.While) -> object:
        return self._with_an_end(node, [node.test])

    def visit_For(self, node: ast.For) -> object:
        if _name_of(node.iter) in ("count", "cycle"):
            return self._with_an_end(node, [])
        return self.generic_visit(node)

    @contextlib.contextmanager
    def _following(self, origins: Origins | None) -> Iterator[None]:
        outer, self._origins = self._origins, origins
        yield
        self._origins = outer

    def _with_an_end(self, loop: ast.While | ast.For, conditions: list[ast.expr]) -> list[ast.stmt]:
        for part in ast.walk(loop):
            if isinstance(part, ast.If) and isinstance(part.body[-1], ast.Break | ast.Return):
                conditions.append(part.test)
        parts = (part for condition in conditions for part in ast.walk(condition))
        may_have_limit = any(isinstance(part, _ORDERINGS) for part in parts)
        self.generic_visit(loop)
        ends = _call("loop_ends", self._place(loop), ast.Constant(may_have_limit))
        loop.body.insert(0, ast.copy_location(ast.If(ends, [ast.Break()], []), loop))
        return [ast.copy_location(ast.Expr(_call("loop_starts", self._place(loop))), loop), loop]

    def _with_line_marks(self, block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        for node in block:
            if not isinstance(node, _SCOPES):  # a nested function may be compiled
                for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                    for name in _BLOCKS:
                        if inner := getattr(owner, name, None):
                            setattr(owner, name, list(self._with_line_marks(inner)))
            yield ast.copy_location(ast.Expr(_call("line_starts", self._place(node))), node)
            yield node

    def _passing_over(self, node: ast.stmt, *, reports_errors: bool) -> ast.stmt:
        call = _call("passed_over", self._place(node), ast.Constant(reports_errors))
        passed_over = ast.UnaryOp(ast.Not(), call)
        handler = ast.ExceptHandler(
            ast.Name("BaseException", ast.Load()), None, [ast.If(passed_over, [ast.Raise()], [])]
        )
        return ast.copy_location(ast.Try([node], [handler], [], []), node)

    def _note_assertion(self, node: ast.stmt) -> None:
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        self.assertion_lines += [f"{self._path}:{line}" for line in lines]

    def _full_name(self, node: ast.expr) -> str:
        """Return what a decorator names, by the module's imports."""
        first, dot, rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).partition(
            "."
        )
        return self._imported.get(first, first) + dot + rest

    def _place(self, node: ast.stmt) -> ast.Constant:
        return ast.Constant(f"{self._path.name}:{node.lineno}")


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load()), list(args), [])


def _name_of(node: ast.expr) -> str:
    """Return the last name of what is called or named: ``c`` for ``a.b.c(d)``."""
    named = node.func if isinstance(node, ast.Call) else node
    return str(getattr(named, "attr", None) or getattr(named, "id", ""))


def _calls_assertion(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and bool(_ASSERTS.search(_name_of(node)))


def _names_assertion_error(node: ast.expr) -> bool:
    return any(getattr(part, "id", None) == "AssertionError" for part in ast.walk(node))
