"""How much a program computes and moves, by which `advise` gives the cost of a fix."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Effort:
    """What one process does in its second training step, or without steps from its first model call to its end.

    `flops` is None where torch has no formulas. `uncounted` names the makers of kernels that ran and aren't included.
    """

    flops: int | None
    bytes_moved: int
    bytes_sent: int
    uncounted: list[str] = field(default_factory=list)
