"""What onnxsmith refuses at once, rather than run out of time, memory or stack."""

from __future__ import annotations

from onnxsmith.diagnostics import GraphError

# Protobuf's parsers stop at 100 nested messages, and each subgraph takes three.
MAX_NESTING = 30
MAX_RANK = 64  # NumPy's own limit
MAX_TENSOR_ELEMENTS = 1 << 40
MAX_INLINED_NODES = 5_000_000
MAX_PROTO_BYTES = (1 << 31) - 1


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise GraphError("limit-exceeded", f"subgraphs are nested more than {MAX_NESTING} deep")
