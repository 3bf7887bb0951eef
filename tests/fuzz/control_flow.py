"""Random programs with Python loops and branches, on whole numbers so that no test is close.

A program has the tensors `x` (n by 3) and `y` (3), and these variables: `v` and `w` (3), `m` (like
`x`), `g` (3 wide, of any length), the int `k`, the float `f`, the bool `b`, the list `rows`, the
dict `d`, and `o`, which starts as None.
"""

import random

HEAD = """\
import torch

def cut(t):
    return t % 7 - 3

def fold(t):
    for row in t:
        if row.sum() > 2:
            return row
    return t.new_zeros(3)

def forward(x, y):
    v, w, m, g = y * 1, y.flip(0), x * 1, x[:1]
    k, f, b, rows, d, o = 0, 0.5, False, [], {"a": y + 1, "n": 1}, None
"""


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lines, self.names = [], 0

    def pick(self, *options):
        return self.rng.choice(options)

    def vector(self, scope):
        simple = self.pick("v", "w", "y", 'd["a"]', *scope["vectors"] * 2)
        number = self.number(scope)
        return self.pick(
            simple,
            f"cut({simple} + {self.pick('v', 'w', 'y')})",
            f"cut({simple} * 2 + {number})",
            f"cut({simple}.roll(1) - w)",
            f"cut({simple} + {self.pick('m', 'g', *scope['matrices'])}.sum(0))",
        )

    def number(self, scope):
        return self.pick("1", "2", "k", "len(x)", 'd["n"]', *scope["numbers"] * 3)

    def condition(self, scope, simple=False):
        limit = self.rng.randint(-2, 3)
        first = self.pick(
            f"{self.vector(scope)}.sum() > {limit}",
            f"({self.pick('v', 'w', *scope['vectors'])} == {limit}).any()",
            f"{self.number(scope)} % 2 == 0",
            f"x.shape[0] > {limit + 2}",
            f"len(g) < {limit + 3}",
            "b",
        )
        if simple or self.rng.random() < 0.8:
            return first
        return f"{first} {self.pick('and', 'or', 'and not')} {self.condition(scope, True)}"

    def simple(self, scope):
        vector, number = self.vector(scope), self.number(scope)
        options = [
            f"v = {vector}",
            f"w = {vector}",
            f"v, w = w, {vector}",
            f"v = {vector} if {self.condition(scope, True)} else w",
            f"k = (k + {number}) % 5",
            f"k = int({vector}[0])",
            f"f = f * 0.5 + {number}",
            f"b = {self.pick('True', 'False', 'not b', f'bool({vector}[1] > 0)')}",
            f"m += {vector}",
            f"m = cut(m * 2 + {vector})",
            f"g = torch.cat([g, {vector}[None]])[-6:]",
            f"g = g[g[:, 0] != {vector}[0]]",
            f'd["a"] = {vector}',
            f'd["n"] = (d["n"] + {number}) % 4',
            f"rows.append({vector})",
            f"rows.insert(0, {vector})",
            f"v = rows[-1] if len(rows) > 0 else {vector}",
            f"o = {vector} if o is None else cut(o + {vector})",
            f"v = cut(sum((r * {number} for r in x), w))",
            f"rows += [cut(r + v) for r in x[:3] if r[0] > {self.rng.randint(-2, 1)}]",
            "w = fold(x)",
            *(f"m[{index}] = {vector}" for index in scope["indices"] * 2),
        ]
        return self.pick(*options)

    def header(self, scope):
        """A loop's first lines, and the scope of its body."""
        self.names += 1
        i, row = f"i{self.names}", f"row{self.names}"
        options = [
            (f"for {i} in range(len(x)):", [i], [f"x[{i}]"], [i], []),
            (f"for {i} in range(len(x) - 1, -1, -2):", [i], [f"x[{i}]"], [i], []),
            (f"for {i} in range({self.pick('3', '9', 'k', 'len(g)')}):", [i], [], [], []),
            (
                f"for {row} in {self.pick('x', 'x.unbind(0)', 'reversed(x.unbind())')}:",
                [],
                [row],
                [],
                [],
            ),
            (f"for {i}, {row} in enumerate(x):", [i], [row], [i], []),
            (f"for {i}, {row} in zip(x[:, 0].long().tolist(), x[1:]):", [i], [row], [], []),
            (f"for {row} in x.split(2):", [f"len({row})"], [], [], [row]),
            (f"for {row} in (y, w):", [], [row], [], []),
            (f"while {i} < 5 and ({self.condition(scope, True)}):", [i], [], [], []),
            ("while True:", [i], [], [], []),
        ]
        text, *added = self.pick(*options)
        inner = {
            name: scope[name] + more
            for name, more in zip(("numbers", "vectors", "indices", "matrices"), added)
        }
        if not text.startswith("while"):
            return [text], inner
        stop = [f"    if {i} > {self.pick('3', 'len(x)')}: break"] if "True" in text else []
        return [f"{i} = 0", text, f"    {i} += 1", *stop], inner

    def block(self, scope, depth, loops, count):
        indent = "    " * depth
        for _ in range(count):
            roll = self.rng.random()
            if roll < 0.55 / depth**3 + 0.03 and loops < 2 and depth < 4:
                lines, inner = self.header(scope)
                self.lines += [indent + line for line in lines]
                self.block(inner, depth + 1, loops + 1, self.pick(1, 2, 3 - loops * 2))
                if self.rng.random() < 0.1:
                    self.lines += [f"{indent}else:", f"{indent}    {self.simple(scope)}"]
            elif roll < 0.9 / depth and depth < 4:
                self.lines.append(f"{indent}if {self.condition(scope)}:")
                self.block(scope, depth + 1, loops, self.rng.randint(0 if loops else 1, 1))
                jumps = ["pass"] * 4 + ["RETURN"] + ["break", "continue"] * 2 * bool(loops)
                self.lines.append(f"{indent}    {self.pick(*jumps)}")
                if self.rng.random() < 0.3:
                    self.lines.append(f"{indent}else:")
                    self.block(scope, depth + 1, loops, 1)
            else:
                self.lines.append(indent + self.simple(scope))


def generate(seed):
    """The text of a module, whose `forward` is the program."""
    writer = Writer(seed)
    scope = {"numbers": [], "vectors": [], "indices": [], "matrices": []}
    writer.block(scope, 1, 0, writer.pick(1, 1, 2, 2, 3))
    body = "\n".join(writer.lines)
    results = ["v", "w"]
    for sign, result in {
        "m ": "m",
        "m[": "m + 0",
        "g = ": "g",
        "k = ": "y * k",
        "f = ": "y * f",
        "b = ": "y if b else -y",
        "d[": 'd["a"] * d["n"]',
        "rows": "torch.stack([y] + rows)",
        "o = ": "y * 0 if o is None else o",
    }.items():
        results += [result] if sign in body else []
    end = f"return {', '.join(results)}"
    return f"{HEAD}{body.replace('RETURN', end)}\n    {end}\n"
