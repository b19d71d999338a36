"""The parts that a report is made of, which the terminal and the site both show.

Each answer has one function that returns its blocks. `plain` writes them as text, and site/templates/blocks.html as
HTML. A `str` is a paragraph, whose line breaks only the terminal keeps. Empty blocks are left out.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from memcases.reports.text.tables import Rows, aligned

Block: TypeAlias = "str | Text | Answer | Code | Table | Labelled | Bullets | Group | Blank"
Tone = Literal["good", "bad", "doubt", "neutral"]


@dataclass(frozen=True)
class Text:
    """A paragraph that the terminal wraps at `width`, if that is given. A no-break space keeps two words together."""

    words: str
    width: int = 0
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Answer:
    """A sentence that answers the user's question. The site repeats it at the top of its page, and on the front one."""

    words: str
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Code:
    """Source, a patch, a command or a program's message, whose lines are kept as they are."""

    text: str


@dataclass(frozen=True)
class Table:
    """Rows, of which the first is the heading. A heading without any words isn't shown."""

    rows: Rows


@dataclass(frozen=True)
class Labelled:
    """Sections, each beside its label. The terminal gives the labels `width` columns."""

    sections: Sequence[tuple[str, Sequence[Block]]]
    width: int = 9


@dataclass(frozen=True)
class Bullets:
    """A list under its `lead`. The site shows only the lead of one that `is_folded`, until the reader opens it."""

    lead: str
    items: Sequence[str]
    width: int = 0
    is_folded: bool = False


@dataclass(frozen=True)
class Group:
    """Blocks under an optional heading. The terminal indents them, and parts them by blank lines if `is_spaced`."""

    parts: Sequence[Block]
    heading: Block = ""
    indent: int = 0
    is_spaced: bool = False


@dataclass(frozen=True)
class Blank:
    """An empty line in the terminal."""


def plain(block: Block) -> str:
    """Return a block as the terminal shows it."""
    match block:
        case Text():
            return _wrapped(block.words, block.width)
        case Answer():
            return block.words
        case Code():
            return block.text
        case Table():
            return aligned(block.rows).lstrip("\n")
        case Labelled():
            sections = ((label, plain(Group(parts)).splitlines()) for label, parts in block.sections)
            cells = (("" if at else label, line) for label, lines in sections for at, line in enumerate(lines))
            return "\n".join(f"{label:{block.width}}{line}" for label, line in cells)
        case Bullets():
            items = [Text(f"- {item}", block.width) for item in block.items]
            return plain(Group(items, block.lead, indent=2)) if items else ""
        case Group():
            texts = [text for part in block.parts if (text := plain(part)) or isinstance(part, Blank)]
            body = textwrap.indent(("\n\n" if block.is_spaced else "\n").join(texts), " " * block.indent)
            return "\n".join(filter(None, [plain(block.heading), body]))
        case Blank():
            return ""
    return block


def answers(block: Block) -> Iterator[Answer]:
    """Yield the answers in a block, in order."""
    if isinstance(block, Answer):
        yield block
    elif isinstance(block, Group):
        for part in (block.heading, *block.parts):
            yield from answers(part)


def _wrapped(words: str, width: int) -> str:
    if not width:
        return words
    lines = textwrap.fill(words, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    return lines.replace("\xa0", " ")
