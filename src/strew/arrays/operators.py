"""The array functions as PyTorch operators, with gradients that are derived in the IR.

`torch.ops.strew.NAME(tensors, numbers, recipe)` gives a list of tensors.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from strew.arrays import calls, frameworks, operands
from strew.arrays.plans import Layout, Signature, Traced, traced_for
from strew.errors import DTypeError, StrewError, at_node
from strew.frontends.numpy.recipes import FUNCTIONS, VERSION, Recipe
from strew.ir import host
from strew.ir.expr import Op, symbols

Tensors = Sequence[torch.Tensor]

NAMES = (*FUNCTIONS, "gradient")

_library = torch.library.Library("strew", "DEF")


def call(
    function: str, options: tuple[Any, ...], numbers: tuple[int, ...], given: dict[str, Any]
) -> Tensors:
    _refuse_torchscript()
    first = next(iter(given.values()))
    if not isinstance(first, torch.Tensor):
        raise DTypeError(
            f"{next(iter(given))} must be a tensor, since another argument is traced or needs a "
            f"gradient; got {type(first).__name__}"
        )
    tensors = [
        _as_tensor(value, name, first, "replace" in options) for name, value in given.items()
    ]
    if torch.compiler.is_dynamo_compiling():
        options = tuple(guard_scalar(o) if isinstance(o, int | float) else o for o in options)
        text = repr((VERSION, function, options, tuple(given)))
        return getattr(torch.ops.strew, function)(tensors, numbers, text)
    return _apply(_recipe(function, options, tuple(given)), numbers, tensors)


def size_of(ids: torch.Tensor) -> Any:
    """One more than the highest id, as a number that a trace can follow."""
    return torch.nn.functional.pad(ids.flatten().long(), (1, 0), value=-1).max().item() + 1


def _refuse_torchscript() -> None:
    if not torch.compiler.is_dynamo_compiling() and torch._C._is_tracing():
        raise StrewError(
            "Strew's functions cannot be traced by TorchScript, which would freeze their sizes. "
            "Use torch.export, or strew.torch.export for ONNX."
        )


@functools.lru_cache(maxsize=1024)
def _recipe(function: str, options: tuple[Any, ...], names: tuple[str, ...]) -> Recipe:
    def plain(option: Any) -> Any:  # NumPy's scalars have no literal
        return option.item() if hasattr(option, "item") else option

    return Recipe(function, tuple(map(plain, options)), names)


def _as_tensor(value: Any, name: str, first: torch.Tensor, assigns: bool) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    is_traced = torch.compiler.is_dynamo_compiling()
    dtype = first.dtype if name in operands.VALUES else None
    if isinstance(value, torch.SymInt | torch.SymFloat) or (
        is_traced and type(value) in (int, float)
    ):
        return torch.scalar_tensor(value, dtype=dtype or torch.int64, device=first.device)
    if is_traced:
        return torch.as_tensor(value, dtype=None if isinstance(value, np.ndarray) else dtype)
    return operands.tensor_like(first, value, name, assigns)


def _is_plain(tensors: Tensors) -> bool:
    """Whether PyTorch has nothing to do for a call but to note it for the gradient."""
    plain = torch.Tensor, torch.nn.Parameter
    is_real = all(type(tensor) in plain and not tensor.is_meta for tensor in tensors)
    return is_real and not frameworks.is_recording(torch)


def _operator(recipe: Recipe) -> Any:
    return getattr(torch.ops.strew, "gradient" if recipe.steps else recipe.function).default


def _apply(recipe: Recipe, numbers: Sequence[int], tensors: Tensors) -> Tensors:
    if _is_plain(tensors):
        return _with_gradient(recipe, numbers, tensors)
    if torch._C._are_functorch_transforms_active():
        raise StrewError(f"{recipe.__name__} does not work under vmap or torch.func's transforms")
    return _operator(recipe)(tensors, numbers, recipe.text)


def _with_gradient(recipe: Recipe, numbers: Sequence[int], tensors: Tensors) -> Tensors:
    is_needed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if is_needed or torch.autograd.forward_ad._current_level >= 0:
        return list(_Differentiable.apply(recipe, numbers, *tensors))
    return _compute(recipe, numbers, tensors)


def _compute(recipe: Recipe, numbers: Sequence[int], tensors: Tensors) -> Tensors:
    if _is_plain(tensors):
        return _run(recipe, numbers, tensors)
    with torch._C._AutoDispatchBelowAutograd():
        return _operator(recipe)(tensors, numbers, recipe.text)


def _run(recipe: Recipe, numbers: Sequence[int], tensors: Tensors) -> Tensors:
    results = calls.run(recipe, (), tuple(numbers), dict(zip(recipe.names, tensors, strict=True)))
    return list(results) if isinstance(results, tuple) else [results]


def _traced(recipe: Recipe, numbers: int, kinds: Sequence[tuple[Any, ...]]) -> Traced:
    layouts = (Layout(operands.dtype_of(dtype), tuple(shape)) for dtype, *shape in kinds)
    named = tuple(zip(recipe.names, layouts, strict=True))
    try:
        return traced_for(Signature(recipe.__name__, recipe, (), numbers, named))
    except StrewError as error:
        raise at_node(error, recipe.__name__) from None


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, *[1 if type(n) is int and n == 1 else None for n in tensor.shape]


def _fake(recipe: Recipe, numbers: Sequence[int], tensors: Tensors) -> Tensors:
    traced = _traced(recipe, len(numbers), list(map(_kind, tensors)))
    env = traced.extents(numbers, tensors)
    for symbol in symbols(*(extent for out in traced.results for extent in out.shape)):
        if symbol not in env:  # the number of a mask's elements
            env[symbol] = torch.library.get_ctx().new_dynamic_size()
    extremes = {Op.MIN: torch.sym_min, Op.MAX: torch.sym_max}
    return [
        tensors[0].new_empty(
            host.evaluator(out.shape, extremes)(env), dtype=operands.torch_dtype(out.dtype)
        )
        for out in traced.results
    ]


def _has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.lru_cache(maxsize=1024)
def _needed(
    recipe: Recipe, numbers: int, wanted: tuple[int, ...], kinds: tuple[tuple[Any, ...], ...]
) -> list[bool]:
    """For each argument and each result, whether the gradient reads it."""
    results = kinds[len(recipe.names) :]
    given = tuple(k for k, kind in enumerate(results) if _has_gradient(kind[0]))
    gradient = recipe.gradient(wanted, given, len(results))
    traced = _traced(gradient, numbers, [*kinds, *(results[k] for k in given)])
    users = traced.program.users()
    pairs = zip(traced.buffers, kinds, strict=False)
    return [bool(users[buffer]) or not _has_gradient(kind[0]) for buffer, kind in pairs]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, numbers: Sequence[int], *tensors: torch.Tensor) -> Any:
        results = _compute(recipe, numbers, tensors)
        exact = [out for out in results if not _has_gradient(out.dtype)]
        ctx.mark_non_differentiable(*exact)
        wanted = tuple(k for k, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted)
        if wanted and len(exact) < len(results):
            known = (*tensors, *results)
            needed = _needed(recipe, len(numbers), wanted, tuple(map(_kind, known)))
            ctx.save_for_backward(
                *[t if is_read else None for t, is_read in zip(known, needed, strict=True)]
            )
            ctx.call = recipe, numbers, wanted, [(t.shape, t.dtype) for t in known]
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor | None) -> Any:
        recipe, numbers, wanted, forms = ctx.call
        found: list[torch.Tensor | None] = [None] * (2 + len(recipe.names))
        given = {k: _conjugate(slope) for k, slope in enumerate(slopes) if slope is not None}
        if given:
            like = next(iter(given.values()))
            known = [  # what is not read needs only its shape
                like.new_zeros((), dtype=dtype).expand(shape) if saved is None else saved
                for saved, (shape, dtype) in zip(ctx.saved_tensors, forms, strict=True)
            ]
            gradient = recipe.gradient(wanted, tuple(given), len(slopes))
            results = _apply(gradient, numbers, [*known, *given.values()])
            for position, result in zip(wanted, results, strict=True):
                found[2 + position] = _conjugate(result)
        return tuple(found)


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch's complex gradients are the conjugates of the IR's."""
    return tensor.conj_physical() if tensor.is_complex() else tensor


def _kernel(implementation: Any) -> Any:
    return lambda tensors, numbers, recipe: implementation(Recipe.parse(recipe), numbers, tensors)


for _name in NAMES:
    _library.define(
        f"{_name}(Tensor[] tensors, SymInt[] numbers, str recipe) -> Tensor[]",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
    )
    _library.impl(_name, _kernel(_run), "CompositeExplicitAutograd")
    _library.impl(_name, _kernel(_with_gradient), "Autograd")
    torch.library.register_fake(f"strew::{_name}", _kernel(_fake), lib=_library)
