"""Dynamic sizes in sets, as keys of dicts, and as arguments of cached functions."""

import collections
import functools

import numpy as np
import pytest
import torch
from export_kit import check_export, module, op_types

import onnxsmith
from onnxsmith import ExportError

ROWS = {"dynamic_shapes": [{0: "n"}]}
FACTORS = {3: 2.0, 7: 5.0}


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


@pytest.mark.parametrize("example", [5, 224])
def test_a_size_in_a_set_branches_on_each_member(example):
    def forward(self, x):
        return x * 2 if x.shape[0] in {224, 384} else x - 1

    check_export(module(forward), *rows(example, 5, 224, 384, 300), **ROWS)


def test_a_shape_in_a_set_of_tuples():
    def forward(self, x):
        return x * 2 if x.shape in self.known else x - 1

    model = module(forward, known=frozenset({(3, 4), (6, 5), (8.0, 4)}))
    check_export(model, *rows(5, 3, 4, 6, 8), **ROWS)


def test_a_size_in_a_set_of_sizes():
    def forward(self, x, y):
        return x.sum() if 3 in {y.shape[0], 9} or x.shape[0] in {y.shape[0], 2} else y.sum()

    sizes = [(5, 6), (5, 5), (2, 6), (4, 3), (2, 2)]
    calls = [(torch.randn(a), torch.randn(b)) for a, b in sizes]
    check_export(module(forward), *calls, dynamic_shapes=[{0: "a"}, {0: "b"}])


def test_a_table_by_size():
    check_export(lambda x: x * FACTORS.get(x.shape[0], -1.0), *rows(5, 3, 7, 9), **ROWS)
    program = onnxsmith.export(lambda x: x * FACTORS[x.shape[0]], *rows(3), **ROWS)
    torch.testing.assert_close(program(torch.ones(7, 4))[0], torch.full((7, 4), 5.0))
    with pytest.raises(ExportError, match="KeyError"):
        program(torch.ones(5, 4))


def test_a_cached_function_with_entries_from_earlier_calls():
    ramp = functools.lru_cache(8)(lambda n, start: torch.arange(start, n + start)[:, None])
    model = module(lambda self, x: x + ramp(x.shape[0], 1) * ramp(x.shape[0], start=2))
    model(*rows(5)[0])
    for _ in range(2):
        program = check_export(model, *rows(5, 3, 9), **ROWS)
    assert "If" not in op_types(program)


@pytest.mark.parametrize("warm", [False, True])
def test_a_cache_in_a_dict(warm):
    def forward(self, x):
        key = x.shape[0], x.shape[1], x.dtype
        if key not in self.ramps:
            self.ramps[key] = torch.arange(x.shape[0])[:, None]
        return x + self.ramps[key]

    model = module(forward, ramps={})
    if warm:
        model(*rows(3)[0])
    check_export(model, *rows(5, 3, 4, 9), **ROWS)


def test_counting_distinct_sizes():
    def forward(self, *parts):
        lengths = {part.shape[0] for part in parts}
        return parts[0].sum() * len(lengths) + len(set(parts[1].shape))

    sizes = [(5, 6), (5, 5), (3, 6), (3, 3), (2, 4)]
    calls = [(torch.randn(a), torch.randn(b, 4), torch.randn(3)) for a, b in sizes]
    check_export(module(forward), *calls, dynamic_shapes=[{0: "a"}, {0: "b"}, None])


def test_a_cached_function_that_solves_a_bounded_size_with_numpy():
    @functools.cache
    def plan(shape):
        name = "_".join(map(str, shape))
        assert np.asarray(shape).dtype == np.int64
        return len(name) + int(np.asarray(shape).prod())

    shapes = [{0: torch.export.Dim("n", min=8, max=11)}]
    check_export(lambda x: x * plan(tuple(x.shape)), *rows(9, 8, 11), dynamic_shapes=shapes)


def in_its_own_shape(x):
    sizes = set(x.shape)
    return x * (7 in sizes)


def stored_and_then_sought(x):
    seen = {}
    seen[x.shape[0]] = 2
    return x * seen.get(7, 1)


def sought_under_the_same_name(x):
    seen = {}
    key = x.shape[0]
    seen[key] = 2
    key = 7
    return x * (key in seen)


def grouped(x):
    counts = collections.defaultdict(int)
    for size in x.shape:
        counts[size] += 1
    return x * len(counts)


@pytest.mark.parametrize(
    "forward",
    [
        in_its_own_shape,
        stored_and_then_sought,
        sought_under_the_same_name,
        grouped,
        lambda x: x * hash(x.shape[0]),
    ],
)
def test_a_key_that_may_meet_unknown_numbers_is_refused(forward):
    with pytest.raises(ExportError) as raised:
        onnxsmith.export(forward, *rows(5), verify=False, **ROWS)
    assert raised.value.code == "frozen-size"
