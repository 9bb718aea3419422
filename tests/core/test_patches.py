"""Every patch of another library is declared, and what it replaces is still where it was."""

import ast
import importlib.metadata
import importlib.util
import inspect

import pytest
from packaging.requirements import Requirement

from pytest_fitcheck._core import patches
from pytest_fitcheck._core.project import PACKAGE
from pytest_fitcheck._ml import torch_compat as compat


def has_to_exist(target, releases):
    if releases in ("some", patches.ADDED):
        return False
    if not importlib.util.find_spec(target.partition(":")[0].partition(".")[0]):
        return False
    needed = Requirement(releases or "pytest")
    return needed.specifier.contains(importlib.metadata.version(needed.name), prereleases=True)


def test_each_target_exists_and_takes_the_parameters_that_are_relied_on():
    moved = []
    for target, (parameters, releases, reason) in patches.declarations().items():
        assert reason
        if not has_to_exist(target, releases):
            continue
        with compat.cuda_names_present():
            found = getattr(*patches.locate(target), moved)
        if found is moved or (
            parameters and not set(parameters.split()) <= set(inspect.signature(found).parameters)
        ):
            moved.append(target)
    assert moved == []


def test_an_undeclared_patch_is_refused():
    with pytest.raises(KeyError, match=r"no row in patches\.tsv"):
        patches.patch("json:loads", None)


def root_of(node):
    """The first name of ``a.b[c]`` and of ``vars(a.b)``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        is_vars = isinstance(node, ast.Call) and ast.unparse(node.func) == "vars"
        node = node.args[0] if is_vars else getattr(node, "value", None)
    return getattr(node, "id", None)


def patches_in(tree):
    nodes = list(ast.walk(tree))
    imports = [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    foreign = [each for n in imports if not getattr(n, "level", 0) for each in n.names]
    libraries = {(each.asname or each.name).partition(".")[0] for each in foreign}
    for node in nodes:
        text = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        changed = node.args[:1] if text == "setattr" else getattr(node, "targets", [])
        changed = [each for each in changed if text or not isinstance(each, ast.Name)]
        if "patch.object" in text or libraries & set(map(root_of, changed)):
            yield ast.unparse(node)


def test_nothing_is_patched_elsewhere():
    # These are there for programs to write to.
    settable = ("os.environ[", "sys.path[", "sys.argv[", "sys.modules[", "ALL_ATTENTION_FUNCTIONS[")
    found = [
        f"{path.name}: {text}"
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "_core" / "patches.py"
        for text in patches_in(ast.parse(path.read_text("utf-8")))
        if not any(each in text for each in settable)
    ]
    assert found == []
