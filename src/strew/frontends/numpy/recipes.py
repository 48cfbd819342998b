"""A call of an array function, or of its gradient, as a value that can be written down."""

import ast
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from strew.errors import ModelError
from strew.frontends.numpy import elements, package, segments, subscripts
from strew.ir.composer import Composer
from strew.ir.expr import Buffer, Expr
from strew.ir.facts import element
from strew.ir.program import redefined
from strew.ir.statements import Gather, Loop
from strew.passes.gradients import pull_back

FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(elements.scatter_elements, elements.scatter_nd),
        *(elements.gather_elements, elements.gather_nd, elements.take),
        *(subscripts.get, subscripts.update),
        *(segments.segment_reduce, segments.segment_softmax, segments.propagate),
        *(package.scatter, package.segment_csr, package.gather_coo, package.gather_csr),
    )
}

# The positions of the arguments whose gradients are wanted, and of the results whose are given.
Step = tuple[tuple[int, ...], tuple[int, ...]]


# Of the text in saved programs. Raise it, and migrate the older text, whenever an option changes.
VERSION = 2
# In version 1, which has no number, a sum kept the type of its values.
_ADDED_IN_VERSION_2 = {
    "segment_reduce": ("raise", None),
    "segment_softmax": ("raise",),
    "propagate": ("raise", None),
}


def _from_version_1(function: str, options: tuple[Any, ...], *rest: Any) -> tuple[Any, ...]:
    return 2, function, (*options, *_ADDED_IN_VERSION_2.get(function, ())), *rest


@dataclass(frozen=True)
class Recipe:
    """A lowering. Each step is a gradient, which also takes the results and their gradients."""

    function: str
    options: tuple[Hashable, ...]
    names: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> "Recipe":
        fields = ast.literal_eval(text)
        version, *fields = _from_version_1(*fields) if isinstance(fields[0], str) else fields
        if version != VERSION:
            raise ModelError(
                f"the program's Strew operators have version {version}, and this Strew reads "
                f"versions up to {VERSION}: install a newer one"
            )
        return Recipe(*fields)

    @functools.cached_property
    def text(self) -> str:
        return repr((VERSION, self.function, self.options, self.names, self.steps))

    @property
    def __name__(self) -> str:
        return "gradient of " * len(self.steps) + self.function

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (recipes are values, and few)
    def gradient(self, wanted: tuple[int, ...], given: tuple[int, ...], results: int) -> "Recipe":
        level = len(self.steps)
        added = [f"result{level}.{k}" for k in range(results)] + [
            f"slope{level}.{k}" for k in given
        ]
        return replace(self, names=(*self.names, *added), steps=(*self.steps, (wanted, given)))

    def __call__(self, compose: Composer, *numbers: Expr, **named: Buffer) -> Sequence[Buffer]:
        if self.steps:
            return self._pull_back(compose, numbers, list(named.values()))
        results = FUNCTIONS[self.function](compose, *self.options, *numbers, **named)
        return [results] if isinstance(results, Buffer) else list(results)

    def _pull_back(
        self, compose: Composer, numbers: Sequence[Expr], buffers: list[Buffer]
    ) -> list[Buffer]:
        *steps, (wanted, given) = self.steps
        count = self.names.index(f"result{len(steps)}.0")
        forward = replace(self, names=self.names[:count], steps=tuple(steps))
        # Built apart, on dense stand-ins: a broadcast argument has a gradient for each element.
        program, inner = compose.program, compose.apart()
        arguments = dict(zip(forward.names, buffers, strict=False))
        for name in (forward.names[k] for k in wanted):
            real = arguments[name]
            arguments[name] = program.buffer(name, real.dtype, real.shape)
            program.add(Gather(arguments[name], element(real), operands=(real,)))
        results = forward(inner, *numbers, **arguments)
        inner.standing = [*dict.fromkeys(r for s in inner.program.statements for r in s.requires)]
        saved = {
            out: inner.program.expand(element(inner.conform(known, out.shape)))
            for out, known in zip(results, buffers[count:], strict=False)
        }
        slopes = {
            results[k]: inner.conform(slope, results[k].shape)
            for k, slope in zip(given, buffers[count + len(results) :], strict=True)
        }
        gradients = pull_back(inner, slopes, [arguments[forward.names[k]] for k in wanted])
        for statement in inner.program.statements:
            assert isinstance(statement, Loop)
            known = saved.get(statement.out)
            program.add(replace(redefined(statement, known), operands=()) if known else statement)
        return gradients
