"""The ranges that made-up numbers are drawn from."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from strew.ir import dtypes
from strew.ir.dtypes import Array, DType

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], Array]

# Larger constants are fills, beside which every other term of a sum would be lost.
_MAX_MIXED = 1e6
_MAX_INTEGER = 2.0**62


@dataclass(frozen=True)
class Spread:
    floats: Draw
    integers: Draw
    density: float = 0.5  # of a mask

    def draw(self, dtype: DType, shape: Shape, rng: np.random.Generator) -> Array:
        """Numbers that the type cannot hold become the nearest that it can."""
        if dtype == dtypes.BOOL:
            return np.asarray(rng.random(shape) < self.density)
        if dtypes.kind(dtype) == "complex":
            real, imaginary = (self.draw(np.finfo(dtype).dtype, shape, rng) for _ in range(2))
            return np.asarray(real + 1j * imaginary, dtype)
        with contextlib.suppress(ValueError):  # not an integer type
            limits = ml_dtypes.iinfo(dtype)
            low, high = max(limits.min, -_MAX_INTEGER), min(limits.max, _MAX_INTEGER)
            numbers = np.rint(np.asarray(self.integers(rng, shape), float))
            whole = np.clip(numbers if low else np.abs(numbers), low, high).astype(np.int64)
            return np.asarray(whole).astype(dtype)
        info, numbers = ml_dtypes.finfo(dtype), self.floats(rng, shape)
        if dtype == numbers.dtype:
            return np.asarray(numbers)
        numbers = np.asarray(numbers if float(info.min) < 0 else np.abs(numbers), float)
        return np.asarray(np.clip(numbers, float(info.min), float(info.max))).astype(dtype)


def _normal(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.standard_normal(shape, np.float32))


def _between(low: int, high: int) -> Draw:
    return lambda rng, shape: np.asarray(rng.integers(low, high + 1, shape))


# An integer that is no index is most often a mask or a flag.
USUAL = Spread(_normal, _between(0, 1))
# For inputs that decide how large a tensor is, or how long a loop runs.
MILD = Spread(_normal, _between(1, 4))
POSITIVE = Spread(lambda rng, shape: rng.uniform(0.01, 1, shape), _between(1, 9), 0.9)
WIDE = Spread(
    lambda rng, shape: np.asarray(20 * _normal(rng, shape)),
    lambda rng, shape: rng.choice([-1, 1], shape) * 2 ** rng.uniform(-2, 10, shape),
    0.2,
)


def among(constants: Iterable[float]) -> Spread:
    """Each number at or near one of the constants, or its negation."""
    centres = np.array([0, *(c for c in constants if abs(c) <= _MAX_MIXED)], float)

    def chosen(rng: np.random.Generator, shape: Shape) -> Array:
        return np.asarray(rng.choice(centres, shape) * rng.choice([1, 1, 1, -1], shape))

    def floats(rng: np.random.Generator, shape: Shape) -> Array:
        centre, moves = chosen(rng, shape), rng.random(shape) < 7 / 8
        return np.asarray(centre + moves * _normal(rng, shape) * _reach(centre, rng, shape))

    return Spread(floats, lambda rng, shape: chosen(rng, shape) + rng.integers(-2, 3, shape))


def near(centre: float, side: int = 0) -> Spread:
    """On both sides of a number and at it, or only above (1) or below (-1)."""

    def offsets(rng: np.random.Generator, shape: Shape) -> Array:
        signs = side or rng.choice([-1, -1, -1, 0, 1, 1, 1], shape)
        return np.asarray(signs * rng.uniform(0.1, 1, shape) * _reach(centre, rng, shape))

    def integers(rng: np.random.Generator, shape: Shape) -> Array:
        moves = offsets(rng, shape)
        return np.asarray(centre + moves + np.sign(moves))

    return Spread(lambda rng, shape: np.asarray(centre + offsets(rng, shape)), integers)


def beside(array: Array, rng: np.random.Generator) -> Array:
    if dtypes.kind(array.dtype) not in ("float", "complex"):
        return array
    return np.asarray(array * rng.uniform(0.9, 1, array.shape)).astype(array.dtype)


def _reach(centre: float | Array, rng: np.random.Generator, shape: Shape) -> Array:
    """From a thousandth of the number to all of it: a window around it may be narrow."""
    return np.asarray(np.where(centre == 0, 1, np.abs(centre)) * 10 ** rng.uniform(-3, 0, shape))


def unusual_first(constants: Iterable[float]) -> list[float]:
    """Those that normally distributed numbers do not reach, and then the tiny ones."""
    ranked = sorted(filter(None, constants), key=lambda c: -abs(math.log(abs(c))))
    return sorted(ranked, key=lambda c: (not 2 < abs(c) <= _MAX_MIXED, abs(c) <= 2))


def searching(constants: Iterable[float]) -> Iterator[Spread]:
    """For an output that has shown nothing yet, the most promising first."""
    ranked = unusual_first(constants)
    for centre in ranked[:3]:
        yield from (near(centre), near(-centre), near(centre, 1), near(centre, -1))
    yield from [Spread(_normal, _between(-4, 8))] * 4  # such as the ends of a slice
    yield Spread(lambda _, shape: np.zeros(shape), _between(0, 0), 0)
    for centre in (1, -1, 1e3, -1e3, 1e-3, 1e9, -1e9):
        yield near(centre, 1 if centre > 0 else -1)
    for centre in ranked[3:9]:
        yield from (near(centre), near(-centre))
