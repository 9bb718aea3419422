"""Hooks that let a test watch a model's layers."""
