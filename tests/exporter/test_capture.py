"""The structure of capture, its driver, and what it must not learn from special sizes."""

import ast
import graphlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types

import onnxsmith
from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter import capture
from onnxsmith.exporter.capture import session

N = {"dynamic_shapes": ({0: "n"},)}


def vectors(*sizes):
    return [(torch.rand(size),) for size in sizes]


def test_no_module_is_in_an_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    source = Path(onnxsmith.__file__).parents[1]
    imports = {}
    for file in Path(capture.__file__).parent.rglob("*.py"):
        names = imports[".".join(file.relative_to(source).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                names.update([node.module], (f"{node.module}.{x.name}" for x in node.names))
            elif isinstance(node, ast.Import):
                names.update(x.name for x in node.names)
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index(f"{capture.__name__}.tracer") < order.index(session.__name__)


def test_restarts_are_bounded(monkeypatch):
    monkeypatch.setattr(session, "MOST_RESTARTS", 5)

    def body(self, x):
        return x + 1 if x.shape[0] > 2 else x

    def forward(x):
        return type("New", (torch.nn.Module,), {"forward": body})()(x)

    with pytest.raises(ExportError, match=r"started again 5 times.*hold a branch"):
        onnxsmith.export(forward, (torch.rand(3),), verify=False, **N)


def test_padding_on_one_side_needs_no_if():
    def forward(x):
        if x.shape[0] % 4:
            x = F.pad(x, (0, 4 - x.shape[0] % 4))
        return x.relu()

    kinds = op_types(check_export(forward, *vectors(6, 4, 1), **N))
    assert (kinds.count("Pad"), kinds.count("Relu"), kinds.count("If")) == (1, 1, 0)


def test_no_alias_is_learnt_from_an_empty_axis():
    def forward(x):
        y = F.pad(x, (0, -(x.size(0) % 3)), value=2)
        d = y.diff()
        y.fill_(1.0)
        return d

    check_export(forward, *vectors(1, 4, 7), **N)


def test_a_vector_of_one_element_is_assigned_to_an_element():
    def forward(v, y):
        v = v.clone()
        v[0] = y
        return v

    shapes = ({0: "m"}, {0: torch.export.Dim.AUTO})
    one = torch.rand(1)
    check_export(forward, (torch.rand(3), one), (torch.rand(5), one), dynamic_shapes=shapes)


def test_verification_tries_both_sides_of_a_comparison():
    def forward(x):
        return x * (x.shape[0] == 37)

    program = onnxsmith.export(forward, (torch.rand(3),), **N)
    assert not program.assembly.trace.branches
    assert any(trial.label == "n=37" for trial in program.verification.trials)
