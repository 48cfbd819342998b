"""Random calls of the torch_scatter package's functions."""

import random

import torch

import strew.torch_scatter


def draw(name: str, seed: int, dtype: torch.dtype = torch.float64) -> tuple[list, dict]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 17]) for _ in range(rng.randint(1, 3))]
    axis, size = rng.randrange(len(shape)), rng.randint(1, 5)
    count = shape[axis] = rng.choice([1, 4, 9])
    leading = [rng.choice([1, n]) if name != "gather_coo" else n for n in shape[:axis]]
    kwargs, is_gather = {}, name.startswith("gather")
    if name.endswith("csr"):
        index = torch.randint(count + 1, (*leading, size + 1)).sort().values
        if is_gather or rng.random() < 0.5:
            index[..., 0], index[..., -1] = 0, count
    elif name.endswith("coo"):
        index = torch.randint(size, (*leading, count)).sort().values
    else:
        index = torch.randint(size, rng.choice([[count], shape, shape[: axis + 1]]))
        kwargs["dim"] = axis - rng.choice([0, len(shape)])
    reduced = [*shape[:axis], size, *shape[axis + 1 :]]
    src = (torch.randn(reduced if is_gather else shape) * 3).to(dtype)
    if "softmax" not in name and rng.random() < 0.3:
        kwargs["out"] = (torch.randn(shape if is_gather else reduced) * 3).to(dtype)
    elif not is_gather and not name.endswith("csr") and rng.random() < 0.5:
        kwargs["dim_size"] = size
    if name in ("scatter", "segment_coo", "segment_csr"):
        kwargs["reduce"] = rng.choice(["sum", "add", "mean", "min", "max"])
    if name == "scatter_std":
        kwargs["unbiased"] = rng.random() < 0.5
    return [src, index], kwargs


def outcome(function, args, kwargs) -> list[torch.Tensor]:
    """The results, then what `out` holds, and then the gradient of the source."""
    src = args[0].clone().requires_grad_(args[0].is_floating_point())
    kwargs = {key: value.clone() if key == "out" else value for key, value in kwargs.items()}
    results = function(src, args[1], **kwargs)
    results = list(results) if isinstance(results, tuple) else [results]
    found = [result.detach() for result in results]
    found += [kwargs["out"].detach()] if "out" in kwargs else []
    if src.requires_grad:
        slope = torch.linspace(1, 2, results[0].numel()).view_as(results[0]).to(src)
        found += torch.autograd.grad(results[0], src, slope, materialize_grads=True)
    return found


NAMES = strew.torch_scatter.__all__
