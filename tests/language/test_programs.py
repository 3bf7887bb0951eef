"""Random programs with nested control flow give the same in NumPy, eagerly and as a model."""

import random

import numpy as np
import pytest
from language.scripts_kit import check, i64, run_cell

from onnxsmith import script


class Program:
    """Integer arithmetic only, kept small by `%`, so that results are exact."""

    def __init__(self, seed):
        self.random, self.loops = random.Random(seed), 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def scalar(self, names, depth=2):
        if not depth or self.random.random() < 0.3:
            return self.pick(*names, f"v[{self.pick(0, 1, -1)}]", str(self.pick(-3, 1, 2, 5)))
        a, b = self.scalar(names, depth - 1), self.scalar(names, depth - 1)
        return self.pick(
            f"({a} {self.pick('+', '-', '*')} {b})",
            f"({a} {self.pick('//', '%')} {self.pick(2, 3, -4)})",
            f"({a} if {self.test(names, 0)} else {b})",
            f"v[{a} % 3]",
            f"abs({a})",
            f"{self.pick('min', 'max')}({a}, {b})",
        )

    def test(self, names, depth=1):
        a, b, c = (self.scalar(names, depth) for _ in range(3))
        plain = f"{a} {self.pick('<', '<=', '>', '==', '!=')} {b}"
        if not depth:
            return plain
        other = self.test(names, depth - 1)
        return self.pick(
            plain,
            plain,
            f"{plain} < {c}",
            f"not {plain}",
            f"{plain} and {other}",
            f"{plain} or {other}",
            a,
        )

    def block(self, names, depth, in_loop):
        names, lines = list(names), []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(names, depth, in_loop)
        if depth < 3 and self.random.random() < 0.35:
            lines.append(self.pick(*["break", "continue"] * 2 * in_loop, self.result(names)))
        return [f"    {line}" for line in lines]

    def statement(self, names, depth, in_loop):
        value, target = f"{self.scalar(names)} % 97", self.pick("a", "b", "c")
        kind = self.pick("set", "set", *["if", "if", "for", "while"] * bool(depth))
        if kind == "set":
            names.append(new := f"t{len(names)}")
            index = self.scalar(names[:-1], 1)
            change = self.pick(
                f"{target} = {new}",
                f"{target} = {target} - {new}",
                f"v[{index} % 3] = {new}",
                f"v[1:] += {new}",
                f"v = (v[::-1] + {new}) % 97",
                f"a, b = b, {new}",
            )
            return [f"{new} = {value}", change]
        if kind == "if":
            lines = [f"if {self.test(names)}:", *self.block(names, depth - 1, in_loop)]
        elif kind == "for":
            self.loops += 1
            size, i = f"{self.scalar(names, 1)} % 4", f"i{self.loops}"
            items = self.pick(
                f"range({size})", f"range({size}, -2, -2)", "range(2)", "[3, -1]", "v + 0"
            )
            lines = [f"for {i} in {items}:", *self.block([*names, i], depth - 1, True)]
        else:
            self.loops += 1
            fuel = f"fuel{self.loops}"
            lines = [
                f"{fuel} = 0",
                f"while {fuel} < 2 and ({self.test(names)}):",
                f"    {fuel} += 1",
            ]
            lines += self.block(names, depth - 1, True)
        if self.random.random() < 0.4:
            lines += ["else:", *self.block(names, depth - 1, in_loop)]
        return lines

    def result(self, names):
        return f"return v, a - b + c + {self.scalar(names, 1)}"

    def source(self):
        names = ["a", "b", "c"]
        body = self.block(names, 3, False)
        return "\n".join(["def f(v, a, b):", "    c = 1", *body, f"    {self.result(names)}", ""])


@pytest.mark.parametrize("seed", range(60))
def test_numpy_eager_mode_and_the_model_agree(seed):
    text = Program(seed).source()
    print(text)
    draw = np.random.default_rng(seed).integers
    cases = [(draw(-9, 9, 3), i64(draw(-9, 9)), i64(draw(-9, 9))) for _ in range(4)]
    check(script(run_cell(text, f"<program {seed}>")["f"]), *cases)
