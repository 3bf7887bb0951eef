"""TorchScript programs of one tensor `x`, of shape [n, 4], for each kind of construct."""

import enum
import math
from typing import Any, NamedTuple, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROGRAMS = {}


def program(source):
    PROGRAMS[source.__name__] = source
    return source


# Numbers


@program
def literals(x):
    n = x.size(0)
    empty = torch.tensor(torch.jit.annotate(list[int], []))
    table = torch.tensor([[n, 2], [3, n + 1]])
    return x * torch.tensor([1.0, 2.0, 3.0, 4.0]), table, torch.tensor(n / 2), empty


@program
def size_arithmetic(x):
    n = x.shape[0]
    whole = [n // 2, -n // 3, n % 3, (-n) % 3, abs(2 - n), min(n, 3), max([n, 2, 4]), int(n * 0.7)]
    rounded = [math.ceil(n / 3), math.floor(n / 3), divmod(n, 3)[1], n << 1, int(n > 2)]
    real = [n**2, math.sqrt(n), math.log(n), round(n / 2), float(n) // 2.0, n % 1.5, 2.0**n]
    return torch.tensor(whole), torch.tensor(rounded), torch.tensor(real)


@program
def numbers_from_data(x):
    count = int((x > 0).sum())
    return torch.ones(count), x * float(x.max()), x + x.min().item(), x[: count // 4]


@program
def numbers_as_results(x):
    return x.size(0), x.numel() / 3, len(x) > 2, bool(x.sum() > 0), x.size()


@program
def truths(x):
    a, b = x.size(0) > 2, x.size(0) % 2 == 0
    return torch.tensor([a & b, a | b, a ^ b, not a, a == b, any([a, b]), all([a, b])])


# Tensors


@program
def casts(x):
    like = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    moved = x.to(x.device).cpu().contiguous().data
    return x.long(), x.to(torch.float64), like + moved, x.type_as(x.int()), x.T, x.mT


@program
def indexing(x):
    n = x.size(0)
    return x[n - 1], x[n // 2 :, 1], x[x > 0], x[:, [0, 2]], x[..., None, ::2], x[x[:, 0].argmax()]


@program
def writes(x):
    y = x.clone()
    y[0] = 1.5
    y[:, 1] = x[:, 2]
    y[y < -1] = 0.0
    y[-1, 3] = x.size(0)
    y[:, torch.tensor([0, 3])] += 2
    y.view(-1).mul_(2)
    return y


@program
def sized_factories(x):
    n = x.size(0)
    ranges = torch.arange(n), torch.linspace(0, 1, n), torch.hann_window(n), torch.eye(n)
    return ranges, x.new_full([n], n), F.one_hot(torch.arange(n), n), x.unfold(0, n, 1)


@program
def resizing(x):
    image, n = x[None, None], x.size(0)
    return (
        F.interpolate(image, scale_factor=2.0),
        F.interpolate(image, size=[n + 1, 3], mode="bilinear"),
        F.interpolate(image, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True),
        F.avg_pool2d(image, [n, 1]),
        F.adaptive_avg_pool2d(image, [1, 2]),
    )


@program
def splitting(x):
    a, b = x.chunk(2, 1)
    head, tail = x.split([1, x.size(0) - 1])
    return a * b, head, tail, x.unbind(1)[2], torch.einsum("ab,cb->ac", x, x)


@program
def row_as_a_list(x):
    row: list[float] = x[0].tolist()
    return x * row[1] + max(row)


# Containers and strings


@program
def lists(x):
    items = [x, x * 2]
    alias = items
    alias.append(x + 1)
    items.insert(0, -x)
    items[1] = items.pop()
    items += [x.abs()]
    items.reverse()
    del items[0]
    sizes = list(x.shape)[::-1] + [1] * 2
    return torch.stack(items[1:]), x.reshape(sizes), len(alias), sorted([3, 1, 2]).index(3)


@program
def comparing_shapes(x):
    if x.shape == [3, 4]:
        x = x + 1
    if x.size(0) in [1, 2]:
        x = x * 2
    return x


@program
def dicts(x):
    table = {"a": x, "b": x + 1}
    table["c"] = table.pop("a") * 2
    table.update({"d": table.get("z", -x)})
    first = table.popitem()[1]
    return {key.upper(): value + first for key, value in table.items()}


@program
def sizes_as_keys(x):
    factors = {1: 0.5, 3: 2.0}
    return x * factors.get(x.size(0), 7.0), x.size(0) in factors


@program
def strings(x):
    mode = "{}_{}".format("scale", x.size(1))
    print("rows:", x.size(0))
    if mode.split("_")[1] == str(4) and mode.startswith("sc") and "%d" % 3 == "3":  # noqa: UP031
        return x * len(mode)
    return x


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


@program
def named_tuples(x):
    pair = Pair(x.min(1).values, x.max(1).values)
    return Pair(pair.high, pair[0] + x.topk(2).values[:, 1])


def scale_by(x, factor: Union[int, Tensor, None], extra: Any):  # noqa: UP007
    if isinstance(extra, tuple):
        x = x + 1
    if isinstance(factor, int):
        return x * factor
    return x if factor is None else x + factor


@program
def unions(x):
    return scale_by(x, x.size(0), 1), scale_by(x, x, (1, 2)), scale_by(x, None, "")


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


class Accumulator:
    def __init__(self, mode: Mode, start: float):
        self.mode, self.start = mode, start
        self.seen = torch.jit.annotate(list[Tensor], [])

    def apply(self, x):
        return x + self.start if self.mode == Mode.ADD else x * self.mode.value

    def __enter__(self):
        self.start += 1

    def __exit__(self, kind: Any, value: Any, trace: Any):
        self.start *= 2


@program
def classes(x):
    total = Accumulator(Mode.ADD, 1.0)
    with total, torch.no_grad():
        total.seen.append(total.apply(x))
    if x.sum() > 0:
        total.seen[0] = total.apply(x)
    return total.seen[0] + Accumulator(Mode.MULTIPLY, 0.0).apply(x)


def shifted(x, by: int):
    return F.relu(x) + by


@program
def forks(x):
    futures = [torch.jit.fork(shifted, x, i + x.size(0)) for i in range(3)]
    return torch.stack([torch.jit.wait(future) for future in futures])


# Branches


@program
def branches_on_sizes_and_data(x):
    if x.size(0) > 2 and x.sum() > 0:
        x = x[1:]
    elif x.size(0) == 1 or x.max() > 2:
        x = torch.cat([x, x])
    return x.relu()


@program
def early_returns(x):
    if x.size(0) < 2:
        return x * 0
    if x[1, 0] > 0:
        if x[0, 0] > 0:
            return x + 1
        x = -x
    return x.sin()


@program
def sides_with_python_values(x):
    mask: Optional[Tensor] = None  # noqa: UP045
    factor, axis = 0.5, 0
    if x.sum() > 0:
        mask, factor, axis = x > 0, 2.0, 1
    y = x.softmax(axis) * factor
    return y if mask is None else y * mask


@program
def sides_that_write(x):
    y, parts = x.clone(), [x]
    if x[0, 0] > 0:
        y[0] = 7
        parts.append(y)
    return torch.cat(parts), y


@program
def squeezing(x):
    return x.squeeze(0).sum(-1).reshape(-1)


# Loops


@program
def static_loops(x):
    for i in range(3):
        for j in range(x.size(1) - 1, 0, -2):
            if j == i:
                continue
            x = x + x[:, j : j + 1] * i
    for factor, column in zip([1.0, 2.0], x.unbind(1)):
        x = x + factor * column[:, None]
    return x


@program
def static_loop_with_a_branch(x):
    for i in range(4):
        if x[0, i] > 0:
            x = x - 0.5
    return x


@program
def recurrence(x):
    state: Optional[Tensor] = None  # noqa: UP045
    outputs = []
    for t, row in enumerate(x):
        state = row if state is None else state.tanh() + row * t
        outputs.append(state)
    return torch.stack(outputs), outputs[-1], len(outputs)


@program
def nested_loops_that_write(x):
    y = torch.zeros_like(x)
    for i in range(x.size(0) - 1, -1, -1):
        for j in range(i + 1):
            if j == 2:
                break
            if x[j, 0] > 0:
                continue
            y[i] += x[j]
    return y


@program
def return_from_a_loop(x):
    for i in range(x.size(0)):
        assert x[i].sum() < 100, "too large"
        if x[i, 0] > 0.3:
            return x[i]
    return x.sum(0)


@program
def growing_while(x):
    steps = 0
    while x.abs().sum() < 100 and steps < x.size(0):
        x, steps = torch.cat([x, x * 2]), steps + 1
    return x, steps


@program
def long_static_loop_with_an_exit(x):
    for _ in range(5000):
        x = x * 1.1
        if x.abs().max() > 10:
            break
    return x


@program
def lists_of_varying_length(x):
    column: list[float] = x[:, 0].tolist()
    kept: list[int] = []
    for i, value in enumerate(column):
        if value > 0:
            kept.append(i)
    parts = [part.softmax(0) for part in x.split(2)]
    return torch.tensor(kept), max(column), torch.cat(parts[1:] + parts[:1])


@program
def indexing_lists_by_data(x):
    tensors, factors, table = [x, -x, x + 1], [1.0, 2.0, 3.0], {"sum": x[0]}
    for i in range(x.size(0)):
        table["sum"] = table["sum"] * factors[i % 3] / 2
    return tensors[int(x[0, :3].argmax())] + table["sum"]


# Modules


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


@program
class Containers(nn.Module):
    chosen: Layer

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()])
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Linear(4, 4)})
        self.chosen = nn.Sigmoid()
        self.scales = {"a": [1.0, 2.0]}
        self.table = [torch.randn(4)]

    def forward(self, x, which: int = 0, key: str = "b"):
        for layer in self.layers:
            x = layer(x)
        layer: Layer = self.layers[which]
        head: Layer = self.heads[key]
        return (
            self.chosen.forward(head.forward(layer.forward(x))) * self.scales["a"][1]
            + self.table[0]
        )


@program
class ObjectsAsAttributes(nn.Module):
    spare: Optional[Accumulator]  # noqa: UP045

    def __init__(self):
        super().__init__()
        torch.jit.script(Accumulator)
        self.total = Accumulator(Mode.ADD, 3.0)
        self.others = [Accumulator(Mode.MULTIPLY, 1.0)]
        self.spare = Accumulator(Mode.ADD, 5.0)
        self.mode = Mode.MULTIPLY

    def forward(self, x):
        spare = self.spare
        assert spare is not None
        return spare.apply(self.others[0].apply(self.total.apply(x))) + len(self.mode.name)


@program
class Scratchpad(nn.Module):
    """Each attribute is written before it is read, so none is state."""

    def __init__(self):
        super().__init__()
        self.last, self.rows, self.parts = torch.zeros(0), 0, [torch.zeros(1)]

    def forward(self, x):
        self.last, self.rows = x, x.size(0)
        self.parts.clear()
        self.parts.append(x)
        if x.sum() > 0:
            self.last = x * 2
            self.parts[0] = -x
        return self.last + self.rows + self.parts[0]


def double_input(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * 2


def shift_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0]


@program
class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        for each in (self, self.inner):
            each.register_forward_pre_hook(double_input)
            each.register_forward_hook(shift_output)

    def forward(self, x):
        return self.inner(x)


@program
class LoopOverAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.state, self.rows = torch.zeros(0), [torch.zeros(1)]

    def forward(self, x):
        self.state = x[0]
        self.rows.clear()
        for row in x:
            expert: Layer = self.experts[int(row[:3].argmax())]
            self.state = expert.forward(row + self.state)
            self.rows.append(self.state)
        return torch.stack(self.rows)


@torch.jit.interface
class Shape:
    def area(self) -> Tensor:
        pass


class Square:
    def __init__(self, size: Tensor):
        self.size = size

    def area(self) -> Tensor:
        return self.size**2


class Circle:
    def __init__(self, size: Tensor):
        self.size = size

    def area(self) -> Tensor:
        return self.size**2 * math.pi


def objects_in_branches_and_loops(x):
    square = Square(x[0])
    for row in x:
        square = Square(square.size / 2 + row)
    shape: Shape = square
    if x.sum() > 0:
        shape = Circle(x[0])
    return shape.area()


@program
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(1, 2, 2, bidirectional=True), nn.GRU(1, 2, batch_first=True)

    def forward(self, x):
        lengths = (x > 0).sum(1).clamp(min=1)
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, False)
        return self.lstm(x[..., None]), self.gru(packed)[1]
