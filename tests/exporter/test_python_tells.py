"""Python that can tell that it is traced gets the right result, or a refusal at its line."""

import contextlib
import functools
import linecache
import logging
import math
import numbers
import warnings

import numpy as np
import pytest
import torch
from export_kit import check_export, module
from torch import randn, tensor

import onnxsmith
from onnxsmith.diagnostics import ExportError

N = {"dynamic_shapes": ({0: "n"},)}
ROWS = [(randn(count, 2),) for count in (3, 2, 5, 12)]
LOG = logging.getLogger(__name__)


def refusal(model, example, **options):
    """The code of the error, and the line that it blames."""
    with pytest.raises(ExportError) as caught:
        onnxsmith.export(model, example, verify=False, **options)
    location = caught.value.diagnostics[0].location
    return caught.value.code, linecache.getline(location.file, location.line)


def label(n):
    return f"size {n}"


def by_variable(n):
    key = f"{n}"
    print(key)
    return key


TEXTS = [
    lambda n: str(n),
    lambda n: f"{n:03d}",
    lambda n: "%d" % n,  # noqa: UP031
    lambda n: "{}".format(n),  # noqa: UP032
    lambda n: repr((n, 2)),
    lambda n: str(torch.Size([n])),
    label,
    by_variable,
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_that_steers_the_model(text):
    def forward(x):
        return x + 1 if text(x.shape[0]) == text(5) else x

    assert refusal(forward, ROWS[0], **N)[0] == "frozen-size"
    check_export(forward, *ROWS, dynamic_shapes=({0: torch.export.Dim("n", max=12)},))


def test_text_of_data():
    check_export(lambda x: x * len(str(x.shape[0] > 4)), *ROWS, **N)
    check_export(lambda x: x * len(str(torch.ones(2))), ROWS[0])
    assert refusal(lambda x: x * len(str(x.argmax().item())), ROWS[0])[0] == "frozen-size"
    assert refusal(lambda x: x * len(f"{x.sum()}"), ROWS[0])[0] == "escaped-tensor"


def demand(condition, message):
    if not isinstance(message, str) or callable(message):
        raise TypeError
    if not condition:
        raise ValueError(message)


def test_text_that_is_only_reported(caplog):
    def forward(x):
        n = x.shape[0]
        print(x, x.shape, n, f"{n:4d} {x.sum().item():.2f}", "%d" % n, label(n))  # noqa: UP031
        LOG.warning("%d rows of %s", n, x.shape)
        warnings.warn("rows: " + ", ".join(str(size) for size in x.shape), stacklevel=1)
        message = f"bad shape {tuple(x.shape)}"
        message += f" of {n}"
        assert n < 100, message
        torch._assert(n < 200, f"{n} rows")
        demand(n < 300, f"{n} rows")
        return x + 1

    with pytest.warns(UserWarning, match="rows"):
        program = onnxsmith.export(forward, ROWS[0], **N, verify=False)
    torch.testing.assert_close(program(*ROWS[2])[0], ROWS[2][0] + 1)


def test_a_report_in_code_without_source():
    scope = {}
    exec("def f(x):\n print(f'{x.shape[0]}', x.shape)\n return x + 1", scope)
    check_export(scope["f"], *ROWS, **N)


def matches(n):
    match n:
        case bool():
            return False
        case int(size) if size > 4:
            return True
    return False


def matches_true(flag):
    match flag:
        case True:
            return True
    return False


@functools.singledispatch
def dispatched(n):
    return False


dispatched.register(int, lambda n: n > 4)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: (x.shape[0] > 4) is True,
        lambda x: (x.shape[0] > 4) is not False,
        lambda x: (x.shape[0] > 4) is (x.shape[0] > 6),
        lambda x: (x[0, 0] > 0).item() is True,
        lambda x: matches(x.shape[0]),
        lambda x: matches(x.argmax().item()),
        lambda x: matches_true(x.shape[0] > 4),
        lambda x: dispatched(x.shape[0]),
        lambda x: np.isscalar(x.shape[0]),
        lambda x: np.isscalar(x.sum().item()),
        lambda x: isinstance(x.shape[0], numbers.Integral),
        lambda x: type(x.shape[0]) is type(1),  # noqa: UP003
        lambda x: type(x.shape[0] > 4) is bool,
        lambda x: type(x.shape[0] / 2).__name__ == "float",
        lambda x: type(x) is torch.Tensor,
        lambda x: x.shape[0].__class__ is int,
    ],
)
def test_identity_and_types(test):
    check_export(module(lambda self, x: x + 1 if self.test(x) else x, test=test), *ROWS, **N)


def test_identity_of_two_sizes():
    def forward(x):
        rows, columns = x.shape
        return x + 1 if rows is columns else x

    assert "rows is columns" in refusal(forward, ROWS[0], **N)[1]


@pytest.mark.parametrize(
    ("risky", "error"),
    [
        (lambda x: torch.linalg.cholesky(x.T @ x), RuntimeError),
        (lambda x: torch.inverse(x[:2]), torch.linalg.LinAlgError),
        (lambda x: x[x.long()], IndexError),
        (lambda x: x[2], (KeyError, IndexError)),
        (lambda x: torch.multinomial(x.abs(), 1), Exception),
        (lambda x: x.view(3, -1), RuntimeError),
        (lambda x: x * (1 / x.sum().item()), ZeroDivisionError),
    ],
)
def test_a_caught_failure(risky, error):
    def recovering(x):
        try:
            return risky(x)
        except error:
            return x

    def raising(x):
        try:
            with torch.no_grad():
                return risky(x)
        except ImportError:
            return x
        except error as caught:
            LOG.info("failed")
            raise ValueError("bad input") from caught
        finally:
            LOG.info("done")

    code, line = refusal(recovering, (randn(3, 2) / 9,), **N)
    assert (code, "lambda x" in line) == ("caught-error", True)
    onnxsmith.export(raising, (randn(3, 2) / 9,), **N, verify=False)


def test_a_suppressed_failure():
    def forward(x):
        with contextlib.suppress(RuntimeError):
            x = torch.linalg.cholesky(x)
        return x

    assert refusal(forward, (tensor([[2.0]]),))[0] == "caught-error"


@pytest.mark.parametrize("index", [5, -6, (5, 0)])
def test_a_caught_index_that_is_out_of_range_on_the_example(index):
    def forward(x):
        try:
            return x + x[index]
        except IndexError:
            return x

    assert refusal(forward, (randn(3, 2),), **N)[0] == "caught-error"


@pytest.mark.parametrize(
    "function",
    [
        lambda n: math.log(n - 2),
        lambda n: math.sqrt(n - 5),
        lambda n: math.isqrt(n - 2),
        lambda n: math.exp(n),
        lambda n: (n - 2) ** -1,
        lambda n: 1 << n - 2,
    ],
)
def test_a_caught_failure_of_arithmetic(function):
    def forward(x):
        try:
            return x * function(len(x))
        except (ValueError, ArithmeticError):
            return x

    assert refusal(forward, (randn(3, 2),), **N)[0] == "caught-error"


@pytest.mark.parametrize(
    "function",
    [
        lambda n: round(n * 5, -1),
        lambda n: float(np.round(n / 2)),
        lambda n: ~n,
        lambda n: -(n > 4) + 3,
        lambda n: 1 + ((n > 4) ^ (n % 2 == 0)) + (True ^ (n > 2)),
    ],
)
def test_operators_that_torchs_numbers_lack(function):
    others = [(randn(n),) for n in (1, 2, 4, 5, 6, 7)]
    check_export(lambda x: x * function(len(x)), (randn(3),), *others, **N)


def test_try_around_what_cannot_fail():
    def forward(x):
        try:
            return (x.sin() * x + math.sqrt(len(x))).sum(0)
        except Exception:
            return x

    check_export(forward, *ROWS, **N)


def test_comparisons_without_a_branch_are_gathered():
    def forward(x):
        return x.view(-1) * (x.shape[0] > 70) if x.shape[0] > 2 else x.view(-1)

    trace = check_export(forward, *ROWS, **N).assembly.trace
    assert [trace.record.format(condition) for condition in trace.comparisons] == ["n >= 71"]
