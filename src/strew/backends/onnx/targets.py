"""What each runtime can be trusted with."""

from dataclasses import dataclass, replace

from strew.errors import InputError


@dataclass(frozen=True)
class Target:
    name: str
    has_scatters: bool = True
    # Whether its ScatterND loses updates when it reduces into one row from two threads.
    rows_race: bool = True
    # Whether the last of repeated updates must win. ONNX forbids them, so the others are left out.
    orders_repeats: bool = False
    # Whether a program's own overwrite may repeat an index where ONNX Runtime gets that right: for
    # single elements, which it writes in order, and for a fill, whose order makes no difference.
    takes_repeats: bool = True
    # Whether a minimum or maximum must keep a NaN, which ONNX leaves open too.
    keeps_nan: bool = False
    # onnxscript's optimizer can drop the reduction of a ScatterND.
    meets_onnxscript: bool = False
    # Whether to select single elements by GatherElements, where Concat and Where would be slow.
    picks_elements: bool = False

    @property
    def needs_detours(self) -> bool:
        """Whether it gains by the forms that lead around ONNX Runtime's scatters."""
        return self.has_scatters and self.rows_race


TARGETS = {
    target.name: target
    for target in (
        Target("onnxruntime"),
        Target("openvino", rows_race=False, takes_repeats=False),
        Target("no-scatter", has_scatters=False),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]


def export_target(name: str) -> Target:
    """For a model that must compute what a framework does, and not what some ONNX model did."""
    strict = replace(target_named(name), orders_repeats=True, keeps_nan=True, meets_onnxscript=True)
    return replace(strict, picks_elements=name == "onnxruntime")
