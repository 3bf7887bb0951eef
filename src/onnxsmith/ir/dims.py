"""Sizes as algebra.

A dim is an int or a `SymbolicDim`: a polynomial, in normal form, over symbols and over floor
divisions, minima, maxima and broadcasts of other dims. `==` compares normal forms, so it means
"provably equal"; `equal` and `less_equal` answer None where they cannot tell.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

from onnxsmith.diagnostics import GraphError

INT64_MAX = 2**63 - 1
_CACHE = 1 << 14
_serials = itertools.count(1)

# Orders atoms and terms, so that equal dims have one normal form.
Key: TypeAlias = "tuple[float | str | Key, ...]"


class Atom:
    """A factor that the polynomial treats as opaque: a symbol, or a function of other dims."""

    __slots__ = ("_hash", "args", "key", "name")
    name: str
    args: tuple[Dim, ...]
    key: Key

    def __init__(self, name: str, args: tuple[Dim, ...], key: Key) -> None:
        self.name, self.args, self.key, self._hash = name, args, key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self._hash == other._hash and self.key == other.key

    @property
    def dim(self) -> SymbolicDim:
        return SymbolicDim((((self,), 1),))

    def __repr__(self) -> str:
        if self.name == "floordiv":
            return "//".join(map(_bracketed, self.args))
        return f"{self.name}({', '.join(map(str, self.args))})" if self.args else self.name


class Symbol(Atom):
    """An integer between two bounds. One without a name equals no other and is not saved."""

    __slots__ = ("anonymous", "high", "low")

    def __init__(self, name: str = "", low: float = 0, high: float = math.inf) -> None:
        serial = 0 if name else next(_serials)
        super().__init__(name or f"?{serial}", (), (0, serial, name, low, high))
        self.low, self.high, self.anonymous = low, high, not name

    def __repr__(self) -> str:
        return self.name


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class SymbolicDim:
    """A sum of `terms`, each a product of atoms and a coefficient. Never a plain constant.

    `SymbolicDim("n")` is the size of that name, which equals the string "n" and hashes as it does.
    """

    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: Terms | str | None) -> None:
        if not isinstance(terms, tuple):
            terms = (((Symbol(terms or ""),), 1),)
        self.terms: Terms = terms
        name = self._name() if len(terms) == 1 else None
        self._hash = hash(name or terms)
        self._symbols: tuple[Symbol, ...] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is SymbolicDim:
            return self is other or self.terms == other.terms
        return isinstance(other, str) and self._is_named(other)

    def _name(self) -> str | None:
        monomial, coefficient = self.terms[0]
        is_atom = coefficient == 1 and len(monomial) == 1 and len(self.terms) == 1
        return monomial[0].name if is_atom and type(monomial[0]) is Symbol else None

    def _is_named(self, text: str) -> bool:
        if (name := self._name()) is not None:
            return name == text
        # Hashing every formula as its text would be slow, and False would mislead.
        if repr(self) == text:
            raise TypeError(f"the size {text} is a formula and no name; compare str(dim)")
        return False

    @property
    def atom(self) -> Atom | None:
        """The atom, if this dim is nothing more."""
        (monomial, coefficient), *rest = self.terms
        return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        if self._symbols is None:
            atoms = [atom for monomial, _ in self.terms for atom in monomial]
            nested = [symbol for atom in atoms for arg in atom.args for symbol in symbols_of(arg)]
            own = [atom for atom in atoms if isinstance(atom, Symbol)]
            self._symbols = tuple(dict.fromkeys(own + nested))
        return self._symbols

    @property
    def anonymous(self) -> bool:
        return any(symbol.anonymous for symbol in self.symbols)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIM) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other) if isinstance(other, _DIM) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return _add(-self, other) if isinstance(other, _DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __pow__(self, exponent: int) -> Dim:
        return product([self] * exponent) if exponent >= 0 else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if isinstance(other, _DIM) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self) if isinstance(other, _DIM) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if isinstance(other, _DIM) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self if isinstance(other, _DIM) else NotImplemented

    def __le__(self, other: Dim) -> bool:
        return self._known(less_equal(self, other)) if isinstance(other, _DIM) else NotImplemented

    def __ge__(self, other: Dim) -> bool:
        return self._known(less_equal(other, self)) if isinstance(other, _DIM) else NotImplemented

    def __lt__(self, other: Dim) -> bool:
        return self <= other - 1 if isinstance(other, _DIM) else NotImplemented

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1 if isinstance(other, _DIM) else NotImplemented

    def __bool__(self) -> bool:
        return not self._known(equal(self, 0))

    def _known(self, answer: bool | None) -> bool:
        if answer is None:
            raise _not_static(self)
        return answer

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(
            self.terms, key=lambda term: (not term[0], term[1] < 0)
        ):
            alone = coefficient == 1 and len(monomial) == 1
            factors = [repr(atom) if alone else _bracketed(atom.dim) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            sign = "-" if coefficient < 0 else "+"
            text += (f" {sign} " if text else sign.strip("+")) + "*".join(factors)
        return text


Dim: TypeAlias = int | SymbolicDim
_DIM = (int, SymbolicDim)


def symbol(name: str = "", low: float = 0, high: float = math.inf) -> SymbolicDim:
    """A named size, or without a name a new unknown one."""
    return Symbol(name, low, high).dim


def symbols_of(dim: object) -> tuple[Symbol, ...]:
    return dim.symbols if isinstance(dim, SymbolicDim) else ()


def atom_of(dim: Dim) -> Atom | None:
    return dim.atom if isinstance(dim, SymbolicDim) else None


def constant_term(dim: Dim) -> int:
    monomial, coefficient = _terms(dim)[0]
    return 0 if monomial else coefficient


def static(dim: Dim) -> int:
    """The dim as a number, for places where ONNX takes no tensor."""
    if isinstance(dim, SymbolicDim):
        raise _not_static(dim)
    return dim


def known(shape: Iterable[Dim | None] | None) -> list[Dim] | None:
    """The sizes of a shape, if each is a number or follows from named ones."""
    sizes: list[Dim] = []
    for dim in shape or ():
        if dim is None or (isinstance(dim, SymbolicDim) and dim.anonymous):
            return None
        sizes.append(dim)
    return None if shape is None else sizes


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def equal(a: Dim | None, b: Dim | None) -> bool | None:
    if a is None or b is None:
        return None
    if a == b:
        return True
    low, high = bounds(a - b)
    return False if low > 0 or high < 0 else True if low == high else None


def less_equal(a: Dim, b: Dim) -> bool | None:
    low, high = bounds(b - a)
    return True if low >= 0 else False if high < 0 else None


@lru_cache(_CACHE)
def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, SymbolicDim):
        quotient = divide_exactly(a, b)
        return _apply("floordiv", (a, b)) if quotient is None else quotient
    if isinstance(a, int) or b == 0:
        return _terms(a)[0][1] // b if a != 0 else 0 // b
    if b < 0:
        return floordiv(-a, -b)
    inexact = {m: c for m, c in a.terms if m and c % b}
    if inexact and all(c < 0 for c in inexact.values()):
        return -floordiv(b - 1 - a, b)  # floor(-x / b) = -ceil(x / b)
    whole = _polynomial({m: c // b for m, c in a.terms if m not in inexact})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    if (common := math.gcd(b, *inexact.values())) > 1:
        return whole + floordiv(_polynomial({m: c // common for m, c in rest.terms}), b // common)
    low, high = bounds(rest)
    if math.isfinite(low) and math.isfinite(high) and low // b == high // b:
        return whole + int(low // b)
    for (inner, *others), coefficient in inexact.items():  # (x//c + y)//b = (x + c*y)//(c*b)
        if abs(coefficient) == 1 and not others and divides_by_number(inner):
            x, c = inner.args
            x = x if coefficient == 1 else c - 1 - x  # -(x // c) = (c - 1 - x) // c
            return whole + floordiv(x + c * (rest - coefficient * inner.dim), c * b)
    return whole + _apply("floordiv", (rest, b))


def ceildiv(a: Dim, b: Dim) -> Dim:
    return -(-a // b)


def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q with a = q * b, if there is one."""
    if b == 0:
        return None
    lead, scale = max(_terms(b), key=_graded)
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = max(_terms(a), key=_graded)
        left = list(monomial)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % scale:
            return None
        step = _polynomial({tuple(left): coefficient // scale})
        quotient, a = quotient + step, a - step * b
    return quotient


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, less_equal)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: less_equal(b, a))


def broadcast(*dims: Dim) -> Dim:
    """The size that broadcasting gives, provided that it succeeds."""
    for dim in dims:
        if isinstance(dim, int) and dim != 1:
            return dim
    return _extreme("broadcast", [dim for dim in dims if dim != 1] or [1], _absorbs)


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replace symbols. With an int for each of them, this evaluates the dim."""
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for monomial, coefficient in dim.terms:
        term: Dim = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values.get(atom, atom.dim)
            else:
                term *= FUNCTIONS[atom.name](*[substitute(arg, values) for arg in atom.args])
        total += term
    return total


def solve(zero: Dim, unknown: Symbol) -> Dim | None:
    """What `unknown` must be for `zero` to vanish, where that takes only an exact division."""
    coefficient = dict(_terms(zero)).get((unknown,), 0)
    rest = zero - coefficient * unknown.dim
    return None if unknown in symbols_of(rest) else divide_exactly(-rest, coefficient)


@lru_cache(_CACHE)
def bounds(dim: Dim) -> tuple[float, float]:
    """Numbers that the dim is sure to lie between, inclusive. They may be infinite."""
    if isinstance(dim, int):
        return dim, dim
    ranges = [_interval(dim)]
    linear = [(m[0], c) for m, c in dim.terms if len(m) == 1 and m[0].args]
    if 0 < len(linear) <= 4 and len(dim.terms) > 1:
        # Expanding a function shows what it shares with the other terms, as in n - min(n, 8).
        ranges += [_expanded_bounds(dim - c * atom.dim, atom, c) for atom, c in linear]
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def _expanded_bounds(rest: Dim, atom: Atom, scale: int) -> tuple[float, float]:
    if divides_by_number(atom):  # b * (x // b) = x - r, with r from 0 to b - 1
        x, b = atom.args[0], static(atom.args[1])
        low, high = bounds(rest * b + x * scale)
        slack = -scale * (b - 1)
        return _scaled(low + min(slack, 0), b, math.ceil), _scaled(
            high + max(slack, 0), b, math.floor
        )
    if atom.name == "floordiv":
        return -math.inf, math.inf
    lows, highs = zip(*[bounds(rest + arg * scale) for arg in atom.args])
    if atom.name == "broadcast":
        return min(lows), max(highs)
    pick = min if (atom.name == "min") == (scale > 0) else max
    return pick(lows), pick(highs)


def _scaled(bound: float, divisor: int, rounding: Callable[[Fraction], int]) -> float:
    return rounding(Fraction(bound) / divisor) if math.isfinite(bound) else bound


def _interval(dim: SymbolicDim) -> tuple[float, float]:
    total_low: float = 0
    total_high: float = 0
    for monomial, coefficient in dim.terms:
        low: float = coefficient
        high: float = coefficient
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (low, high) for b in _atom_bounds(atom)]
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if atom.name == "floordiv" and not divides_by_number(atom):
        (low, high), (least, _) = map(bounds, atom.args)
        return (0, high) if low >= 0 and least >= 0 else (-math.inf, math.inf)
    return _expanded_bounds(0, atom, 1)


def divides_by_number(atom: Atom) -> bool:
    return atom.name == "floordiv" and bool(atom.args) and isinstance(atom.args[1], int)


@lru_cache(_CACHE)
def _absorbs(a: Dim, b: Dim) -> bool:
    """Whether broadcasting gives `a`: it does if `b` is 1 whenever `a` is."""
    low, high = bounds(a)
    if a == b or low > 1 or high < 1:
        return True
    atom = atom_of(a)
    return isinstance(atom, Symbol) and substitute(b, {atom: 1}) == 1


def _extreme(name: str, dims: Iterable[Dim], beats: Callable[[Dim, Dim], bool | None]) -> Dim:
    kept: list[Dim] = []
    for dim in dims:
        atom = atom_of(dim)
        for item in atom.args if atom and atom.args and atom.name == name else (dim,):
            if not any(beats(other, item) for other in kept):
                kept = [other for other in kept if not beats(item, other)] + [item]
    return kept[0] if len(kept) == 1 else _apply(name, tuple(sorted(kept, key=_key)))


def _apply(name: str, args: tuple[Dim, ...]) -> SymbolicDim:
    return Atom(name, args, (1, name, tuple(map(_key, args)))).dim


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, SymbolicDim) else (((), dim),)


def _key(dim: Dim) -> Key:
    return tuple((_graded(term), term[1]) for term in _terms(dim))


def _graded(term: tuple[Monomial, int]) -> Key:
    return len(term[0]), tuple(atom.key for atom in term[0])


def _polynomial(coefficients: dict[Monomial, int]) -> Dim:
    terms = sorted((term for term in coefficients.items() if term[1]), key=_graded)
    return SymbolicDim(tuple(terms)) if terms and terms[-1][0] else coefficients.get((), 0)


@lru_cache(_CACHE)
def _add(a: SymbolicDim, b: Dim) -> Dim:
    total = dict(a.terms)
    for monomial, coefficient in _terms(b):
        total[monomial] = total.get(monomial, 0) + coefficient
    return _polynomial(total)


@lru_cache(_CACHE)
def _multiply(a: SymbolicDim, b: Dim) -> Dim:
    total: dict[Monomial, int] = {}
    for (left, x), (right, y) in itertools.product(a.terms, _terms(b)):
        monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
        total[monomial] = total.get(monomial, 0) + x * y
    return _polynomial(total)


def _bracketed(dim: Dim) -> str:
    atom = atom_of(dim)
    plain = isinstance(dim, int) or (
        atom is not None and not (atom.args and atom.name == "floordiv")
    )
    return str(dim) if plain else f"({dim})"


def _not_static(dim: Dim) -> GraphError:
    message = f"the size {dim} is dynamic, and a number is needed here"
    return GraphError("size-not-static", message, node=dim)
