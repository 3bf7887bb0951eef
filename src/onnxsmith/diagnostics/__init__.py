"""Codes, messages and source locations, and their terminal, SARIF and HTML forms."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
