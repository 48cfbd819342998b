"""What `optimize` did, as data."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import onnx_ir


@dataclass(frozen=True)
class ScatterReport:
    node: str  # its name, or its output's if it has none
    operator: str
    loop: str  # what it means; empty if its ranks are unknown
    action: str  # what was done, or why nothing was
    remains: bool  # whether the result still has a scatter for it
    warnings: list[str]


@dataclass(frozen=True)
class Verification:
    verified: bool
    detail: str


@dataclass(frozen=True)
class Report:
    target: str
    scatters: list[ScatterReport]
    operators_before: dict[str, int]
    operators_after: dict[str, int]
    verification: Verification

    @property
    def remaining(self) -> list[ScatterReport]:
        return [scatter for scatter in self.scatters if scatter.remains]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = []
        for scatter in self.scatters:
            lines += [f"{scatter.operator} {scatter.node!r}: {scatter.action}", f"  {scatter.loop}"]
            lines += [f"  Warning: {warning}" for warning in scatter.warnings]
        before, after = (sum(c.values()) for c in (self.operators_before, self.operators_after))
        return "\n".join(
            [*lines, f"{before} nodes before, {after} after", self.verification.detail]
        )


def count_operators(model: onnx_ir.Model) -> dict[str, int]:
    """Over all subgraphs and functions."""
    owners = (model.graph, *(function.graph for function in model.functions.values()))
    return dict(sorted(Counter(node.op_type for o in owners for node in o.all_nodes()).items()))
