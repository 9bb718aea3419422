"""Renderers of plain records."""
