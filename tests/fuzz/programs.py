"""Random PyTorch programs, as source text that can be pasted into a test.

Each statement is tried on the example as it is drawn, so that the program is valid there. All but
the last few keep their numbers exact, and no rounding can tip a comparison or an index.
"""

import linecache
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# Each `{field}` is drawn by the method of `Draw` with that name. `{a}` and `{b}` are tensors, and
# the axes and sizes are those of `{a}`.
VIEWS = """
{a}.transpose({axis}, {axis}); {a}.mT; {a}.permute({permutation}); {a}.movedim({axis}, {axis})
{a}.unsqueeze({axis}); {a}.unsqueeze(-1); {a}.squeeze({axis}); {a}.flatten({axis}); {a}.view(-1)
{a}.reshape({size}, -1); {a}.reshape(-1, {size}); {a}.reshape({sizes}); {a}.contiguous()
{a}.unflatten({axis}, (-1, 2)); {a}.expand({size}, *{a}.shape); {a}.expand_as({b})
{a}.narrow({axis}, {small}, {size}); {a}.select({axis}, {index}); {a}.diagonal({number}, 0, -1)
{a}[{key}]; {a}[{key}]; {a}[{key}]; {a}.chunk(2, {axis})[{index}]; {a}.split(2, {axis})[0]
{a}.unfold({axis}, 2, {step}).clone(); {a}.detach(); {a}.tensor_split(2, {axis})[1]
"""
LAYOUT = """
{a}.clone(); {a}.flip({axis}); {a}.roll({amount}, {axis}); {a}.roll({amount}); {a}.tril({number})
{a}.triu({amount}); torch.cat([{a}, {b}], {axis}); torch.stack([{a}, {b}], {axis})
torch.cat([{a}[{slice}], {a}]); {a}.repeat({repeats}); {a}.repeat_interleave({step}, {axis})
F.pad({a}, ({number}, {small})); F.pad({a}, ({small}, {amount}, {small}, 0), value={number})
F.pad({a}, (1, {small}), mode={padding}); torch.diag_embed({a}); {a}.diff(dim={axis})
"""
INDEXING = """
{a}.index_select({axis}, {positions}); {a}[{positions}]; {a}[..., {positions}]; {a}[{a} > {number}]
{a}[{positions}, {slice}]; {a}[{b}.long() % {bound}]; {a}.gather({axis}, {b}.long() % {bound})
{a}[{b}.long() % 2, ..., {b}.long() % 2 - 1]; {a}.masked_fill({b} > {number}, {number})
{a}.scatter_add({axis}, {a}.long() % {bound}, {a}); {a}.index_fill({axis}, {positions}, {number})
{a}.nonzero(); {a}.sort({axis}).values; {a}.topk({size}, {axis}).values; {a}[[{index}, {index}]]
{a}.index_add({axis}, {positions}, {a}); F.one_hot({a}.long() % 3, 3)
"""
ELEMENTWISE = """
{a} {operator} {b}; {a} {operator} {b}; {a} {operator} {scalar}; {scalar} {operator} {a}
{a} {comparison} {b}; {a} {comparison} {scalar}; {a}.unsqueeze({axis}) {operator} {b}
{a} // {divisor}; {a} % {divisor}; {a}.fmod({divisor}); {a} / {scale}; {a} ** {small}
{scalar} // ({a}.abs() + 1); torch.div({a}, {divisor}, rounding_mode='trunc'); -{a}; {a}.abs()
torch.div(torch.ones((), dtype=torch.long), {a}.long().abs() + 1, rounding_mode='trunc') * {b}
{a}.relu(); {a}.sign(); {a}.floor(); {a}.round(); ~{a}; {a} & {b}; {a} | {b}; {a} ^ {b}
{a}.clamp({number}, {number}); {a}.relu().clamp(max={scalar}); torch.maximum({a}, {b})
torch.where({a} > {number}, {a}, {b}); torch.where(~({b} > 0), {scalar}, {a})
{a}.to({dtype}); {a}.to({dtype}).to({dtype}); {a}.type_as({b}); {a} {operator} {weight}
"""
REDUCTIONS = """
{a}.sum({axis}, keepdim={flag}); {a}.sum(); {a}.sum(({axis}, {axis})); {a}.cumsum({axis})
{a}.amax({axis}, keepdim={flag}); {a}.min({axis}).values; {a}.max(); {a}.argmax({axis})
{a}.any({axis}); {a}.all({axis}, keepdim={flag}); {a}.sign().prod({axis}); {a}.count_nonzero({axis})
F.max_pool1d({a}, 2, {step}, ceil_mode={flag}); F.max_pool1d(F.pad({a}, (1, 1)), 2)
F.avg_pool1d({a}, 2, {step}, {bit}, ceil_mode={flag})
"""
PRODUCTS = """
{a} @ {b}; {a}.mT @ {b}; {a} @ {b}.mT; {a}.mT @ {a}; {a}.mT @ {a}[..., 0]; {a} @ {matrix}
({a} * {scale}) @ {b} + {b}; F.linear({a}, {matrix}.T, {a}.new_ones(())); {a} @ {weight} / {scale}
torch.outer({a}.flatten(), {b}.flatten()); torch.einsum('...i,...i->...', {a}, {b})
torch.addmm({b}, {a}, {a}.T, beta={number}, alpha={number})
F.conv1d({a}, {kernel}, padding={bit}, stride={step}) {operator} {b}
"""
CREATION = """
{positions}; torch.full(({size}, {size}), {scalar}); torch.eye({size}, {size})
{a}.new_zeros({sizes}); torch.ones_like({a}); torch.tensor({size})
torch.arange({amount}, {amount}, {stride})
"""
WRITES = """
{a}[{key}] = {scalar}; {a}[{key}] = {b}.clone(); {a}[{key}] {operator}= {scalar}; {a}.neg_()
{a}.add_({b}.clone()); {a}.mul_({scalar}); {a}.copy_({b}.clone()); {a}.fill_({scalar}); {a}.relu_()
{a}[{a} > {number}] = {scalar}; {a}.masked_fill_({b} > 0, {number}); {a}[{positions}] = {scalar}
{a}[{positions}] += 1; {a}.clamp_(max={number}); {a}.diagonal().zero_(); {a}[1:] = {a}[:-1].clone()
{a}.index_put_(({b}.long() % 2,), {a}.new_ones(()), accumulate=True); {a}.mT[{key}] = {number}
"""
ROUNDED = """
{a}.sin(); {a}.tanh(); {a}.softmax({axis}); {a}.log_softmax({axis}); {a}.mean({axis}); F.gelu({a})
F.silu({a}); {a} / ({b}.abs() + 3); {a} * (1 / ({b}.abs() + 3)); {a}.var({axis})
{a}.norm(dim={axis}); {a}.logsumexp({axis}); {a} * ({a}.square().mean(-1, True) + 1).rsqrt()
{a} / ({size} + 2); F.normalize({a}, dim={axis}); F.layer_norm({a} + {b}, {a}.shape[{axis}:])
{a} / ({a}.pow({power}).mean({axis}, keepdim={flag}) + 1).sqrt() * {weight}
F.interpolate({a}, scale_factor={zoom}, mode='linear') @ w[:14].view(7, 2) + w[:2]
F.interpolate({a}, size={size}, mode='linear'); torch.atan2({a} + 0.0, {a}.new_full((), -1))
"""


def _templates(text):
    return [template.strip() for template in re.split("[;\n]", text) if template.strip()]


EXACT_GROUPS = [VIEWS, LAYOUT, INDEXING, ELEMENTWISE, REDUCTIONS, PRODUCTS, CREATION, WRITES]
GROUP_WEIGHTS = [5, 3, 3, 5, 2, 3, 1, 4]
TEMPLATES = {group: _templates(group) for group in [*EXACT_GROUPS, ROUNDED]}
SCOPE = {"torch": torch, "F": F, "w": (torch.arange(64.0) * 5 % 7 - 3) / 2}


class Draw:
    """The fields of one statement."""

    def __init__(self, rng, tensors):
        self.rng, names = rng, list(tensors)
        self.first = rng.choice(names[-2:] if rng.random() < 0.6 else names)
        self.second = rng.choice(names)
        self.shape = tensors[self.first].shape

    def __getitem__(self, field):
        return getattr(self, field)()

    def one_of(self, *choices):
        return str(self.rng.choice(choices)).format_map(self)

    def a(self):
        return self.first

    def b(self):
        return self.second

    def axis(self):
        return self.rng.randrange(-len(self.shape), len(self.shape)) if self.shape else 0

    def permutation(self):
        return self.rng.sample(range(len(self.shape)), len(self.shape))

    def sizes(self):
        return "[" + ", ".join(f"{self.first}.size({axis})" for axis in self.permutation()) + "]"

    def repeats(self):
        return [self.rng.choice([1, 1, 2]) for _ in self.shape]

    def size(self):
        forms = (
            "{n}",
            "{n}",
            "{n}",
            "({n} + 1)",
            "({n} - 1)",
            "({n} // 2)",
            "({n} % 3)",
            "({n} * 2)",
        )
        return self.one_of(
            *forms, "min({n}, 2)", "max({n} - 2, 1)", "(({n} + {n}) // 3)", "{small}"
        )

    def n(self):
        return self.one_of("{a}.size({axis})", "{a}.size({axis})", "{b}.size(-1)", "len({b})")

    def bound(self):
        return self.one_of("max({size}, 1)")

    def amount(self):
        return self.one_of("{number}", "{number}", "{size}", "-{size}")

    def scalar(self):
        return self.one_of("{number}", "{number}", "{size}", 0.5, -1.5, 0.0, 1.0, True)

    def divisor(self):
        return self.one_of(2, 3, -2, "({n} + 1)", "({b}.abs() + 1)")

    def slice(self):
        start, stop = (self.one_of("", "{amount}") for _ in range(2))
        return f"{start}:{stop}" + self.one_of("", "", ":2")

    def key(self):
        parts = ["{slice}", "{slice}", ":", "{index}", "None"]
        key = ", ".join(self.one_of(*parts) for _ in range(self.rng.randint(1, 2)))
        return self.one_of("", "", "..., ") + key

    def positions(self):
        return self.one_of(
            "torch.arange({size})",
            "torch.arange({n} - 1, -1, -1)",
            "torch.arange(-{size}, 0)",
            "torch.arange({small}, {n}, 2)",
            "torch.tensor([{index}])",
        )

    def weight(self):
        return f"w[: {self.shape[-1] if self.shape else 1}]"

    def matrix(self):
        return f"w[: {2 * self.shape[-1] if self.shape else 2}].view(-1, 2)"

    def kernel(self):
        return f"w[: {4 * max((*self.shape[-2:-1], 1))}].view(2, -1, 2)"

    def __getattr__(self, field):
        return lambda: self.rng.choice(CHOICES[field])


CHOICES = {
    "number": [-2, -1, 0, 1, 2, 3],
    "small": [0, 1, 2],
    "bit": [0, 1],
    "index": [0, 1, -1, -2],
    "step": [1, 2, 3],
    "stride": [1, 2, -1, -2],
    "scale": [2, 0.5, -4, 1],
    "power": [2, 2, 4],
    "zoom": [1.4, 1.5, 2.0],
    "flag": [True, False],
    "operator": ["+", "-", "*"],
    "comparison": ["<", ">=", "==", "!="],
    "padding": ["'reflect'", "'replicate'", "'circular'"],
    "dtype": ["torch.float32", "torch.float64", "torch.int64", "torch.int32", "torch.bool"],
}


@dataclass
class Program:
    source: str
    inputs: list[tuple[torch.dtype, list[int | str]]]  # a string names a dynamic axis
    example_sizes: dict[str, int]

    def function(self):
        name = f"<program {hash(self.source):x}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        exec(compile(self.source, name, "exec"), scope := dict(SCOPE))
        return scope["program"]

    def dynamic_shapes(self):
        return tuple(
            {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for _, shape in self.inputs
        )

    def arguments(self, sizes):
        generator, made = torch.Generator().manual_seed(sum(sizes.values())), []
        for dtype, shape in self.inputs:
            whole = torch.randint(-6, 7, [sizes.get(s, s) for s in shape], generator=generator)
            made.append(whole / 2 if dtype.is_floating_point else whole)
        return tuple(made)

    def __str__(self):
        return f"# {self.inputs}, traced at {self.example_sizes}\n{self.source}"


def generate(seed):
    rng = random.Random(seed)
    sizes = ["n", "m", "n", 1, 2, 3, 4] if rng.random() < 0.8 else [1, 2, 3, 3, 4, 5]
    dtypes = torch.float32, torch.float32, torch.float32, torch.int64
    inputs = [(rng.choice(dtypes), rng.choices(sizes, k=rng.randint(1, 3))) for _ in range(2)]
    program = Program("", inputs, {name: rng.choice([1, 2, 3, 3, 4, 4, 5, 5]) for name in "nm"})
    tensors = dict(zip("xy", program.arguments(program.example_sizes)))
    groups = rng.choices(EXACT_GROUPS, GROUP_WEIGHTS, k=rng.randint(2, 7))
    groups += [ROUNDED] * (rng.random() < 0.4)
    lines = [line for group in groups if (line := _statement(rng, group, tensors))]
    # What nothing reads is returned, and so is some of the rest, which a write may have reached.
    mentions = re.findall(r"\w+", " ".join(lines))
    results = [name for name in tensors if mentions.count(name) == 1 or rng.random() < 0.25]
    lines.append(f"return [{', '.join(results or tensors)}]")
    program.source = "def program(x, y):\n" + "".join(f"    {line}\n" for line in lines)
    return program


def _statement(rng, group, tensors):
    """A line that runs on the example, whose result is added to `tensors`; or None."""
    for _ in range(8):
        draw = Draw(rng, tensors)
        text = rng.choice(TEMPLATES[group]).format_map(draw)
        if group is WRITES and 0 in tensors[draw.first].stride():
            continue  # PyTorch leaves open what a write to an expanded tensor does
        if group is ROUNDED and not tensors[draw.first].is_floating_point():
            continue
        try:
            if group is WRITES:
                exec(text, SCOPE | tensors)
                return text
            result = eval(text, SCOPE | tensors)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if _is_small(result) and (group is ROUNDED or _is_exact(result)):
            tensors[name := f"v{len(tensors) - 2}"] = result
            return f"{name} = {text}"
    return None


def _is_small(tensor):
    return tensor.ndim <= 5 and tensor.numel() <= 400


def _is_exact(tensor):
    """Whether there is room in float32 for a product of two such numbers, at other sizes too."""
    sixteenths = tensor.double() * 16
    return bool(((sixteenths.abs() <= 2048) & (sixteenths == sixteenths.round())).all())
