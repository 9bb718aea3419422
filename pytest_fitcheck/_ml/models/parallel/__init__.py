"""Spreading a model over several devices, the same way for ``fit.load()`` and for dry runs."""
