"""Prepares each Python process of a sandbox. The launcher puts this folder on ``PYTHONPATH``."""

import contextlib
import importlib.machinery
import importlib.util
import sys

# Another Python may lack fitcheck, or be too old for it. The supervisor then refuses its downloads.
with contextlib.suppress(ImportError, SyntaxError):
    importlib.import_module("pytest_fitcheck._sandbox.startup").install()

# This file hides any other of its name, which has to run too.
_others = [entry for entry in sys.path if not __file__.startswith(f"{entry}/sitecustomize")]
_spec = importlib.machinery.PathFinder.find_spec(__name__, _others)
if _spec and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
