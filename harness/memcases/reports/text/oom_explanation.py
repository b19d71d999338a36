"""Explain an out-of-memory failure in words: what was asked for, what was allocated, and the cause.

Other reports use its parts to describe a GPU at any moment. A "hole" in the output is a free cached block.
"""

from __future__ import annotations

from collections.abc import Sequence

from memcases.protocol.roles import ACTIVATIONS
from memcases.reports.text.blocks import Block, Code, Labelled, Table, plain
from memcases.reports.text.leaks import behind_oom
from memcases.results.layout import BlockInfo, Layout, Line, Origin
from memcases.results.run import Holder, Oom
from memcases.sizes import format_size

_LARGEST_SHOWN = 5
_HOLES_SHOWN = 4
# Blocks that C++ allocates reach us without an op of their own.
_OP_NAMES = {"empty": "a new tensor or copy", "copy": "a copy"}


def explain(oom: Oom, kind: str) -> str:
    return plain(explanation(oom, kind))


def explanation(oom: Oom, kind: str) -> Labelled:
    """Return the full explanation, in labelled sections. `kind` is "virtual" or "real"."""
    gpu = f"{kind} GPU {oom.device}"
    sections: list[tuple[str, Sequence[Block]]] = [
        ("Leak", behind_oom(oom.leak, kind) if oom.leak else []),
        (
            "Asked",
            [f"{format_size(oom.requested)} of {gpu}{asker(oom.origin)}", Code("\n".join(code_lines(oom.origin)))],
        ),
        ("In", [oom.process] if oom.process else []),
        ("Held", [f"{format_size(oom.allocated)} allocated: {held(oom.layout)}"]),
        ("Largest", [largest_table(oom.layout)]),
        ("Holes", [holes(oom.layout, oom.reserved - oom.allocated)]),
        ("Free", [f"{format_size(oom.free)} outside the {format_size(oom.reserved)} that torch had reserved"]),
        ("Others", list(map(_other_process, oom.others))),
        ("Cause", ["\n".join(_after_leak(oom) if oom.leak else _cause(oom))]),
    ]
    return Labelled(sections)


def labelled(sections: Sequence[tuple[str, Sequence[str]]]) -> str:
    return plain(Labelled(sections))


def in_brief(oom: Oom, kind: str) -> str:
    rank = "" if oom.rank is None else f" in rank {oom.rank}"
    cause = f"a leak of {format_size(oom.leak.per_step)} with each {oom.leak.step}" if oom.leak else oom.cause
    return (
        f"{format_size(oom.requested)} of {kind} GPU {oom.device}{rank}{asker(oom.origin)}, with "
        f"{format_size(oom.allocated)} allocated and {format_size(oom.reserved)} reserved. Cause: {cause}."
    )


def held(layout: Layout) -> str:
    parts = " and ".join(f"{format_size(size)} {part}" for part, size in layout.of_activations.items())
    notes = {ACTIVATIONS: f" (of which {parts})"} if parts else {}
    sizes = (f"{format_size(size)} {role}{notes.get(role, '')}" for role, size in layout.held.items())
    return ", ".join(sizes) or "nothing"


def held_columns(layouts: Sequence[Layout]) -> dict[str, list[int]]:
    """Return the columns of a table of layouts, by title: each memory category, and the parts of the activations."""
    columns = {}
    for role in dict.fromkeys(role for layout in layouts for role in layout.held):
        columns[role] = [layout.held.get(role, 0) for layout in layouts]
        for part in (part for layout in layouts for part in layout.of_activations if role == ACTIVATIONS):
            columns[f"of which {part}"] = [layout.of_activations.get(part, 0) for layout in layouts]
    return columns


def largest(layout: Layout) -> str:
    return plain(largest_table(layout))


def largest_table(layout: Layout) -> Table:
    rows = [(format_size(block.size), tensor(block), _op_and_line(block)) for block in layout.largest[:_LARGEST_SHOWN]]
    return Table([("", "", ""), *rows])


def block_in_brief(block: BlockInfo) -> str:
    return f"{format_size(block.size)} of {tensor(block)}" + (
        f", from {_op_and_line(block)}" if _op_and_line(block) else ""
    )


def holes(layout: Layout, cached: int) -> str:
    if not layout.holes:
        return "none"
    sizes = ", ".join(map(format_size, layout.holes[:_HOLES_SHOWN]))
    more = ", ..." if layout.hole_count > _HOLES_SHOWN else ""
    count = "1 hole" if layout.hole_count == 1 else f"{layout.hole_count} holes"
    return f"{format_size(cached)} cached in {count}: {sizes}{more}"


def _cause(oom: Oom) -> list[str]:
    needed, usable = oom.allocated + oom.requested, format_size(oom.usable)
    taken = sum(holder.reserved + holder.context for holder in oom.others)
    room = format_size(oom.usable - needed)
    if oom.cause == "size":
        return [
            f"size. The live tensors and the request come to {format_size(needed)}, and torch can use {usable}:",
            f"at least {format_size(needed - oom.usable)} too much, even with no holes.",
            "That is only this request's shortfall. What the program would have asked for next isn't counted.",
            *([f"Other processes have {format_size(taken)} of the GPU."] if taken else []),
        ]
    return [
        f"fragmentation. The live tensors and the request come to {format_size(needed)}, {room} under what torch",
        "can use. But no hole can take the request, and a hole beside a live tensor can't be given back.",
    ]


def _after_leak(oom: Oom) -> list[str]:
    return [f"the leak. Without what it kept, the request would fit. The last straw was {oom.cause}."]


def _other_process(holder: Holder) -> str:
    return (
        f"{holder.name} (pid {holder.pid}): {format_size(holder.allocated)} allocated, "
        f"{format_size(holder.reserved)} reserved, and a CUDA context of {format_size(holder.context)}"
    )


def asker(origin: Origin) -> str:
    """Return the op and the module that asked for a block, as the end of a phrase."""
    op = f", for {_OP_NAMES.get(origin.op, origin.op)}" if origin.op else ""
    return op + (f" in {origin.module}" if origin.module else "")


def code_lines(origin: Origin) -> list[str]:
    lines = [f"at {_quoted(origin.line)}"] if origin.line else []
    if origin.user_line and origin.user_line != origin.line:
        lines.append(f"from {_quoted(origin.user_line)}")
    return lines


def _quoted(line: Line) -> str:
    return f"{line}: {line.code}" if line.code else f"{line}, in {line.function}"


def tensor(block: BlockInfo) -> str:
    tensor = f"{block.dtype}{block.shape}" if block.dtype else ""
    return " ".join(filter(None, [block.name or block.role, tensor]))


def _op_and_line(block: BlockInfo) -> str:
    origin = block.origin or Origin()
    op = _OP_NAMES.get(origin.op or "", origin.op)
    line = f"at {origin.line.file.rpartition('/')[2]}:{origin.line.line}" if origin.line else None
    return " ".join(filter(None, [op, line]))
