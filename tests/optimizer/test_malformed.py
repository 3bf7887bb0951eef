"""A malformed model gets an error that names its fault."""

import pytest
from rule_kit import parse

from onnxsmith import ops, optimize
from onnxsmith.diagnostics import GraphError


@pytest.mark.parametrize("job", [optimize, ops.infer_shapes])
@pytest.mark.parametrize(
    "call",
    [
        "If<then_branch = 1, else_branch = 2>(c)",
        "Loop<body = 1>(n, c, x)",
        "Scan<body = 1, num_scan_inputs = 1>(x)",
    ],
)
def test_a_body_that_is_not_a_graph(call, job):
    model = parse(f"(bool c, int64 n, float[2] x) => (float[2] y) {{ y = {call} }}")
    with pytest.raises(GraphError, match=r"takes GRAPH for '\w+', and has INT"):
        job(model)
