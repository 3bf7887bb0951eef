"""Lowerings of torch's tensor operators."""
