"""Compares `strew.torch_scatter` with the real package, which must be installed."""

import collections
import inspect

import torch
import torch_scatter
from scatter_calls import NAMES, draw, outcome

import strew.torch_scatter

SEEDS = 100


def difference(name: str, seed: int, dtype: torch.dtype) -> str:
    args, kwargs = draw(name, seed, dtype)
    # The package's own faults, as docs/torch_scatter.md lists them.
    if name.endswith("csr") and not name.startswith("gather"):
        args[1][..., 0], args[1][..., -1] = 0, args[0].shape[args[1].dim() - 1]
    elif name.startswith("segment") and "out" in kwargs:
        args[1][..., 0] = 0
        how = kwargs.get("reduce") or name.split("_")[1]
        kwargs["out"] += {"min": 100, "max": -100}.get(how, 0)
    try:
        theirs = outcome(getattr(torch_scatter, name), args, kwargs)
    except (RuntimeError, ValueError, IndexError):
        return "the package raises"
    ours = outcome(getattr(strew.torch_scatter, name), args, kwargs)
    if name == "scatter_std" and dtype.is_floating_point:  # its gradient is NaN without any spread
        theirs[-1] = theirs[-1].where(theirs[-1].isfinite(), ours[-1])
    try:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError as error:
        print(name, seed, dtype, args[0].shape, args[1].shape, list(kwargs), error)
        return "different"
    return "same"


def main() -> None:
    found = collections.Counter()
    for name in NAMES:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
            for m in (strew.torch_scatter, torch_scatter)
        )
        assert ours == theirs, name
        for dtype in (torch.float32, torch.float64, torch.int64):
            found.update(difference(name, seed, dtype) for seed in range(SEEDS))
    print(dict(found))
    raise SystemExit(found["different"] > 0)


if __name__ == "__main__":
    main()
