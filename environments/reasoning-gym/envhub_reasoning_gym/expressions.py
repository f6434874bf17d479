"""The value of a model's formula. It is parsed, never run, and its cost is bounded by its length."""

import ast
import cmath
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import TypeAlias

MAX_CHARS = 500

Sloped: TypeAlias = tuple[complex, complex]
"""A function's value and its derivative, at one point."""
_Function: TypeAlias = Callable[[complex], complex]

_ARITHMETIC: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FUNCTIONS: dict[str, tuple[_Function, _Function]] = {
    "sin": (cmath.sin, cmath.cos),
    "cos": (cmath.cos, lambda z: -cmath.sin(z)),
    "tan": (cmath.tan, lambda z: 1 / cmath.cos(z) ** 2),
    "asin": (cmath.asin, lambda z: 1 / cmath.sqrt(1 - z * z)),
    "acos": (cmath.acos, lambda z: -1 / cmath.sqrt(1 - z * z)),
    "atan": (cmath.atan, lambda z: 1 / (1 + z * z)),
    "exp": (cmath.exp, cmath.exp),
    "log": (cmath.log, lambda z: 1 / z),
    "sqrt": (cmath.sqrt, lambda z: 0.5 / cmath.sqrt(z)),
    "abs": (lambda z: complex(abs(z)), lambda z: z / abs(z)),
}
_ALIASES = {"ln": "log", "Abs": "abs", "arcsin": "asin", "arccos": "acos", "arctan": "atan"}
_CONSTANTS = {"E": cmath.e, "pi": cmath.pi, "C": 1.0}
_POINTS = [
    sign * size for size in (0.043, 0.087, 0.29, 0.61, 0.83, 1.31, 2.17, 3.71, 11.3, 23.9, 211) for sign in (1, -1)
]
_TOLERANCE = 1e-8


def arithmetic(text: str) -> tuple[Fraction, list[int]]:
    """The exact value of whole numbers joined by + - * /, and those numbers. Raises ValueError for anything else."""

    def walk(node: ast.expr) -> tuple[Fraction, list[int]]:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return Fraction(number), [number]
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                value, used = walk(inner)
                return -value, used
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                (one, used), (other, more) = walk(left), walk(right)
                return _ARITHMETIC[type(op)](one, other), used + more
        raise ValueError("Only whole numbers and + - * / are allowed.")

    try:
        return walk(_parse(text))
    except ZeroDivisionError:
        raise ValueError("It divides by zero.") from None


def is_antiderivative(text: str, integrand: str, variable: str) -> bool:
    """Whether its derivative equals the integrand, at every test point where the integrand is real."""
    answer, target = _parse(text), _parse(integrand)
    wanted = {}
    for point in _POINTS:
        with suppress(ArithmeticError, ValueError):
            value = _at(target, variable, point)[0]
            # Near the end of a float's range, a right answer could overflow.
            if abs(value) < 1e100 and abs(value.imag) <= _TOLERANCE * abs(value):
                wanted[point] = value
    # Near a root, an expanded polynomial loses its relative precision.
    slack = _TOLERANCE * min(1.0, max(map(abs, wanted.values()), default=0.0))
    try:
        return bool(wanted) and all(
            cmath.isclose(_at(answer, variable, point)[1], value, rel_tol=_TOLERANCE, abs_tol=slack)
            for point, value in wanted.items()
        )
    except ArithmeticError:
        return False


def _at(formula: ast.expr, variable: str, point: float) -> Sloped:
    constants = {name: (complex(value), 0j) for name, value in _CONSTANTS.items()}
    return _sloped(formula, constants | {variable: (complex(point), 1 + 0j)})


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_CHARS:
        raise ValueError("The formula is too long.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("It is not a formula.") from None


def _sloped(node: ast.expr, names: Mapping[str, Sloped]) -> Sloped:
    """In floats, where a tower of powers overflows at once."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return complex(number), 0j
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.UnaryOp(op=ast.UAdd(), operand=inner):
            return _sloped(inner, names)
        case ast.UnaryOp(op=ast.USub(), operand=inner):
            return _combined(ast.Sub(), (0j, 0j), _sloped(inner, names))
        case ast.BinOp(left=left, op=op, right=right):
            return _combined(op, _sloped(left, names), _sloped(right, names))
        case ast.Call(func=ast.Name(id=name), args=[inner], keywords=[]) if _ALIASES.get(name, name) in _FUNCTIONS:
            function, derivative = _FUNCTIONS[_ALIASES.get(name, name)]
            value, slope = _sloped(inner, names)
            return function(value), derivative(value) * slope if slope else 0j
    raise ValueError("It uses a name or a notation that is not allowed.")


def _combined(op: ast.operator, left: Sloped, right: Sloped) -> Sloped:
    (u, du), (v, dv) = left, right
    match op:
        case ast.Add():
            return u + v, du + dv
        case ast.Sub():
            return u - v, du - dv
        case ast.Mult():
            return u * v, du * v + u * dv
        case ast.Div():
            return u / v, (du - u / v * dv) / v
        case ast.Pow():
            return u**v, v * u ** (v - 1) * du + (u**v * cmath.log(u) * dv if dv else 0)
    raise ValueError("It uses an operator that is not allowed.")
