"""What libraries write around their loops: searches, grids of positions, and lazy buffers."""

import numpy as np
import pytest
import torch
from export_kit import check_export, module, op_types

import onnxsmith
from onnxsmith.diagnostics import ExportError

SHAPES = ({0: "rows", 1: "columns"},)


def grids():
    torch.manual_seed(0)
    return [(torch.randn(*sizes),) for sizes in [(5, 6), (1, 1), (2, 9), (8, 3)]]


def check(function):
    return check_export(function, *grids(), dynamic_shapes=SHAPES)


def refusal(function):
    with pytest.raises(ExportError) as caught:
        onnxsmith.export(function, grids()[0], dynamic_shapes=SHAPES, verify=False)
    return caught.value.code


def first(items, default=None):
    for item in items:
        return item
    return default


def second(items):
    first(items)
    return first(items, -1)


def test_a_loop_over_a_filtered_generator():
    def forward(x):
        total = x[0] * 0
        for row in (x[i] for i in range(len(x)) if i % 3):
            total = total * 2 + row
        return total

    assert "Loop" in op_types(check(forward))


def test_a_helper_that_searches_a_generator():
    def forward(x):
        found = first(i for i in range(len(x)) if x[i, 0] > 0)
        return x * (-1 if found is None else found + 1)

    assert "Loop" in op_types(check(forward))


def test_a_generator_that_is_used_twice_does_not_start_again():
    assert refusal(lambda x: x * second(i for i in range(len(x)))) == "frozen-size"


def test_a_variable_with_two_underscores():
    def forward(x):
        for __row in x:
            x = x + __row
        return x

    check(forward)


@pytest.mark.parametrize("indexing", ["ij", "xy"])
def test_a_grid_of_positions_from_numpy(indexing):
    def forward(x):
        starts = [list(range(0, size, 2)) for size in x.shape]
        axes = np.meshgrid(*starts, indexing=indexing)
        pairs = np.asarray([axis.flatten() for axis in axes]).T
        x = x if isinstance(pairs, np.ndarray) else -x
        again = np.stack(axes, axis=-1).reshape(-1, 2)
        return torch.stack([x[i, j] for i, j in pairs]), torch.tensor(again[-1].tolist())

    check(forward)


@pytest.mark.parametrize("use", [np.sum, lambda a: a * 2, lambda a: a == 1, lambda a: a[a[0] :]])
def test_other_uses_of_such_an_array_are_refused(use):
    def forward(x):
        positions = np.array(list(range(len(x))))
        return x * float(np.sum(use(positions)))

    assert refusal(forward) == "frozen-size"


def test_a_long_table_of_slices_takes_no_branch():
    windows = [(slice(start, start + 2),) for start in np.arange(200) % 3]

    def forward(x):
        return torch.stack([row[windows[i]].sum() for i, row in enumerate(x)])

    assert "If" not in op_types(check(forward))


def test_a_short_table_of_settings_stays_plain():
    settings = [(1, 1), (3, 2)]

    def forward(x):
        size, stride = settings[(x.sum() > 0).long()]
        return torch.nn.functional.avg_pool1d(x, size, stride, size // 2)

    check(forward)


def test_a_buffer_that_the_first_trip_puts_in_a_list():
    def forward(self, x):
        totals = []
        for i, row in enumerate(x):
            if len(totals) == 0:
                totals.append(torch.zeros_like(row))
            totals[0][i % 2 :] += row[i % 2 :]
        return totals[0]

    assert "Loop" in op_types(check(module(forward)))
