"""Quantized layers and fake quantization."""
