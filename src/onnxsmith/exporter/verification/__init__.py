"""Comparing an exported program with eager PyTorch, and finding the cause when they differ."""

from onnxsmith.exporter.verification.checking import verify_program

__all__ = ["verify_program"]
