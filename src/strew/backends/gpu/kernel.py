"""A loop nest as a Triton kernel, launched on PyTorch's current stream."""

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language

from strew.backends.gpu import codegen
from strew.backends.gpu.arithmetic import stored_type
from strew.backends.shared.actions import Action, Launch, Operands
from strew.backends.shared.nests import Nest, flatten, simplified
from strew.ir import algebra, host
from strew.ir.dtypes import DType
from strew.ir.expr import Op, find
from strew.ir.host import Env

# Products and sums round apart, as they do on the CPU.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

_BLOCK = 1024
_FOLD_BLOCK = 512  # smaller, since a block waits for its longest fold
_MAX_FOLD_COLUMNS = 128
_CACHED_KERNELS = 1024


def function_of(source: str) -> Any:
    """Triton reads a function's source back, so that is filed where `inspect` looks."""
    name = f"<strew {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return scope["kernel"]


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def _compiled(source: str) -> Any:
    return triton.jit(function_of(source))


class Kernel:
    """The nest's order is not kept. With `atomic`, the value is combined into the target."""

    def __init__(self, nest: Nest, atomic: Op | None = None) -> None:
        flat, atoms = flatten(nest)
        self._flat = simplified(flat)
        self._buffers = nest.buffers
        self._source = codegen.source_of(self._flat, atomic)
        params = {param: atoms[param.payload[0]] for param in find(Op.PARAM, *self._flat.domain)}
        extents = [algebra.substitute(var.extent, params) for var in self._flat.domain]
        self._extents, self._params = host.evaluator(extents), host.evaluator(atoms)
        self._can_fault = any(expr.has(Op.CHECKED) for expr in nest.expressions)

    def bind(self, sizes: Env) -> list[Action]:
        extents, params = self._extents(sizes), self._params(sizes)
        if 0 in extents:
            return []
        rows, columns, blocks = self._tiling(extents)
        launch, count = _compiled(self._source)[blocks,], len(self._buffers)
        views = [
            (k, b.dtype) for k, b in enumerate(self._buffers) if stored_type(b.dtype) != b.dtype
        ]

        def job(*tensors: torch.Tensor) -> int:
            pointers = list(tensors[:count])
            for position, dtype in views:
                pointers[position] = _as_stored(pointers[position], dtype)
            fault = tensors[0].new_zeros(1, dtype=torch.int32) if self._can_fault else None
            launch(*pointers, fault, *params, rows, columns, **OPTIONS)
            return 0 if fault is None else int(fault)

        return [Launch(job, Operands(self._buffers))]

    def _tiling(self, extents: tuple[int, ...]) -> tuple[int, int, int]:
        """A block's rows and columns, and the number of blocks."""
        has_fold = self._flat.value.has(Op.FOLD)
        if codegen.has_lanes(self._flat):
            rows = _FOLD_BLOCK // codegen.TOTAL_LANES
            return rows, codegen.TOTAL_LANES, triton.cdiv(math.prod(extents), rows)
        if not extents:
            return 1, 1, 1
        *outer, last = extents
        block, widest = (_FOLD_BLOCK, _MAX_FOLD_COLUMNS) if has_fold else (_BLOCK, _BLOCK)
        columns = min(triton.next_power_of_2(last), widest) if outer else widest
        rows = block // columns if outer else 1
        return rows, columns, triton.cdiv(math.prod(outer), rows) * triton.cdiv(last, columns)


def _as_stored(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    stored = getattr(torch, stored_type(dtype).name)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.view(stored)
