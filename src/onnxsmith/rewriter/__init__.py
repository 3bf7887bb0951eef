"""Patterns, the worklist driver that applies rules, and helpers for rule writers."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
