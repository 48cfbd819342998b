"""What each runtime can be trusted with."""

from dataclasses import dataclass

from strew.errors import InputError


@dataclass(frozen=True)
class Target:
    name: str
    has_scatters: bool = True
    # Whether its ScatterND loses updates when it reduces into one row from two threads.
    rows_race: bool = True
    # Whether to make the last of repeated rows win in a plain ScatterND, which ONNX leaves open.
    orders_repeats: bool = False


TARGETS = {
    target.name: target
    for target in (
        Target("onnxruntime"),
        Target("openvino", rows_race=False),
        Target("no-scatter", has_scatters=False),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]
