"""Edit a copy of the user's Python source, keeping its layout and comments, and describe what changed.

`SourceFile` finds code with `ast`, but edits the text. One edit may follow another, so every character remembers the
line that it had in the user's own file, and a statement is always found by that line.
"""

from __future__ import annotations

import ast
import difflib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

Node = ast.expr | ast.stmt | ast.keyword

_INDENT = "    "


class Inapplicable(Exception):
    """A fix can't be applied to this program. The message says why, as a sentence."""


@dataclass(frozen=True)
class Spot:
    """A statement's position: its index in `block`, which is one of the bodies of `parent`."""

    parent: ast.AST
    block: list[ast.stmt]
    index: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.index]


def calls_in(node: ast.AST, *names: str) -> list[ast.Call]:
    """Return the calls to a function or method with one of these names, or all calls, the outermost first."""
    found = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in found if not names or called(call) in names]


def called(call: ast.Call) -> str:
    """Return the last part of the called name: `step` for `optimizer.step()`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class SourceFile:
    """An editable copy of one file or notebook cell, which messages call `label`.

    Edits are queued until `commit`, so that the nodes of `tree` stay valid until then.
    """

    def __init__(self, label: str, text: str) -> None:
        self.label, self.before, self.text = label, text, text.removesuffix("\n") + "\n"
        # Each character's line in the user's file, or 0 if it was inserted.
        self._origins = [number for number, line in enumerate(_lines(self.text), 1) for _ in line]
        # Each queued edit's start, end, new text and original line.
        self._pending: list[tuple[int, int, str, int]] = []
        self._parse()

    def commit(self) -> None:
        if not self._pending:
            return
        ordered = sorted(enumerate(self._pending), key=lambda each: (each[1][:2], each[0]), reverse=True)
        for _, (start, end, text, origin) in ordered:
            self.text = self.text[:start] + text + self.text[end:]
            self._origins[start:end] = [origin] * len(text)
        self._pending = []
        self._parse()

    def path(self, line: int, is_wanted: Callable[[ast.stmt], object] = calls_in) -> list[Spot]:
        """Return the statements from the top level down to the first wanted one on that line, or an empty list."""
        return next((path for path in self._paths(self.tree, line) if is_wanted(path[-1].statement)), [])

    def call(self, line: int, *names: str) -> ast.Call | None:
        """Return the outermost call on that line to something with one of these names."""
        return next((call for call in calls_in(self.tree, *names) if self.covers(call, line)), None)

    def code(self, node: Node) -> str:
        return self.text[slice(*self._span(node))]

    def operand(self, node: ast.expr) -> str:
        """Return the node's code, in parentheses if an operator or a dot beside it would need them."""
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        return self.code(node) if is_atom else f"({self.code(node)})"

    def unused_name(self, *names: str) -> str:
        choices = itertools.chain(names, (f"{names[0]}{number}" for number in itertools.count(2)))
        taken = {each.id for each in ast.walk(self.tree) if isinstance(each, ast.Name)}
        return next(each for each in choices if each not in taken)

    def separate(self, *lines: int) -> None:
        """Give each statement a line of its own, on these lines and in the blocks around them, and commit."""
        self.commit()
        spots = (spot for line in lines for path in self._paths(self.tree, line) for spot in path)
        for spot in {id(spot.block): spot for spot in spots}.values():
            is_top = spot.parent is self.tree
            indent = self._indent(spot.block[0]) + ("" if self._starts_line(spot.block[0]) else _INDENT)
            for statement in spot.block:
                if not self._starts_line(statement) and (not is_top or any(self.covers(statement, n) for n in lines)):
                    start = self._span(statement)[0]
                    self._pending.append((len(self.text[:start].rstrip("; \t")), start, f"\n{indent}", 0))
        self.commit()

    def replace(self, node: Node, text: str) -> None:
        start, end = self._span(node)
        self._pending.append((start, end, text, self._origins[start]))

    def cut_down(self, node: Node, start: Node) -> None:
        """Cut off all of `node` that follows `start`, as from `model.cuda()` to `model`.

        A line that would then do nothing is removed, unless it is all of its block.
        """
        name, whole = self.code(start), self.code(node)
        for spot in self.path(self.original_line(node.lineno))[-1:]:
            line = self.text[self._line_starts[node.lineno] : self._line_starts[node.lineno + 1]].strip()
            if not calls_in(start) and line in (whole, f"{name} = {whole}") and len(spot.block) > 1:
                self.remove(spot.statement)
                return
        self._pending.append((self._span(start)[1], self._span(node)[1], "", 0))

    def surround(self, node: Node, before: str, after: str) -> None:
        start, end = self._span(node)
        self._pending += [(start, start, before, self._origins[start]), (end, end, after, self._origins[end - 1])]

    def set_keyword(self, call: ast.Call, name: str, value: str) -> None:
        given = next((keyword for keyword in call.keywords if keyword.arg == name), None)
        others: list[Node] = [*call.args, *call.keywords]
        if given:
            self.replace(given.value, value)
            return
        if unpacked := [keyword.value for keyword in call.keywords if keyword.arg is None]:
            # The `**kwargs` may have it already, and a keyword can't be given twice.
            self.surround(unpacked[-1], "dict(", f", {name}={value})")
            return
        close = self._span(call)[1] - 1
        if call.args and self._span(call.args[0])[1] > close:
            # A generator that is the only argument shares the call's parentheses.
            self.surround(call.args[0], "(", f", {name}={value})")
            return
        # Insert after any parentheses around the last argument, and before a comma, a comment or the call's own `)`.
        at = max((self._span(each)[1] for each in others), default=close)
        at += len(re.split(r"[,#]", self.text[at:close])[0].rstrip())
        self._pending.append((at, at, f"{', ' if others else ''}{name}={value}", self._origins[at]))

    def insert_before(self, statement: ast.stmt, *lines: str) -> None:
        self._insert(self.first_line(statement), self._indent(statement), lines)

    def insert_after(self, statement: ast.stmt, *lines: str) -> None:
        self._insert(_last_line(statement) + 1, self._indent(statement), lines)

    def remove(self, statement: ast.stmt) -> None:
        self._pending.append((self._line_starts[statement.lineno], self._line_starts[_last_line(statement) + 1], "", 0))

    def wrap(self, statements: Sequence[ast.stmt], header: str) -> None:
        """Indent these consecutive statements under `header`, such as a `with` or a `for`."""
        self.insert_before(statements[0], header)
        level = "\t" if "\t" in self._indent(statements[0]) else _INDENT
        texts = (each for part in statements for each in ast.walk(part) if isinstance(each, ast.Constant))
        in_texts = {number for each in texts for number in range(each.lineno + 1, _last_line(each) + 1)}
        for number in range(self.first_line(statements[0]), _last_line(statements[-1]) + 1):
            start = self._line_starts[number]
            if number not in in_texts and self.text[start : self._line_starts[number + 1]].strip():
                self._pending.append((start, start, level, 0))

    def prepare(self, *lines: str) -> None:
        """Insert these lines after the leading imports, unless the top level has them already, and commit."""
        self.commit()
        present = {ast.unparse(statement) for statement in self.tree.body}
        imports = (each for each in self.tree.body if isinstance(each, ast.Import))
        present |= {f"import {alias.name}" for each in imports for alias in each.names if not alias.asname}
        leading = list(itertools.takewhile(_is_preamble, self.tree.body))
        number = _last_line(leading[-1]) + 1 if leading else self.first_line(self.tree.body[0])
        self._insert(number, "", [line for line in lines if ast.unparse(ast.parse(line)) not in present])
        self.commit()

    def original_line(self, number: int) -> int:
        """Return the user's number for a line of the edited text. A new line gets that of the one before it."""
        end = self._line_starts[min(number + 1, len(self._line_starts) - 1)]
        return next((origin for origin in reversed(self._origins[:end]) if origin), 1)

    def place(self, node: Node) -> str:
        """Return where the node is in the user's file, as in `train.py:12`."""
        return f"{self.label}:{self.original_line(node.lineno)}"

    def edited_line(self, original: int) -> int:
        if original not in self._origins:
            return original
        return self.text.count("\n", 0, self._origins.index(original)) + 1

    def changes(self) -> Iterator[str]:
        """Yield each change as a small diff: its place in the user's file, and the lines to remove and to add."""
        old, new = _lines(self.before.removesuffix("\n") + "\n"), _lines(self.text)
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if kind != "equal":
                place = f"{self.label}:{start + 1}" if end > start else f"{self.label}, after line {start}"
                lines = [*(f"- {line}" for line in old[start:end]), *(f"+ {line}" for line in new[new_start:new_end])]
                yield f"{place}\n{''.join(lines)}".rstrip("\n")

    def _parse(self) -> None:
        self._line_starts = [0, *itertools.accumulate(map(len, _lines(self.text)), initial=0)]
        try:
            self.tree = ast.parse(self.text)
        except SyntaxError as error:
            raise Inapplicable(f"The Python that runs memcases can't parse {self.label}: {error.msg}.") from None

    def _paths(self, parent: ast.AST, line: int) -> Iterator[list[Spot]]:
        """Yield the path to each statement on the line. A compound one counts only if none of its members does."""
        parts = [parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())]
        for block in (getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block):
                if self.covers(statement, line):
                    spot = Spot(parent, block, index)
                    yield from [[spot, *rest] for rest in self._paths(statement, line)] or [[spot]]

    def covers(self, node: Node, line: int) -> bool:
        return line in self._origins[slice(*self._span(node))]

    def _span(self, node: Node) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(_last_line(node), node.end_col_offset or 0)

    def _offset(self, number: int, column: int) -> int:
        """Return the index in `text` of a line and a column, which ast counts in bytes."""
        start = self._line_starts[number]
        return start + len(self.text[start : self._line_starts[number + 1]].encode()[:column].decode())

    def _starts_line(self, statement: ast.stmt) -> bool:
        return not self.text[self._line_starts[statement.lineno] : self._span(statement)[0]].strip()

    def _indent(self, statement: ast.stmt) -> str:
        line = self.text[self._line_starts[statement.lineno] : self._line_starts[statement.lineno + 1]]
        return line[: len(line) - len(line.lstrip())]

    def first_line(self, statement: ast.stmt) -> int:
        return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))

    def _insert(self, number: int, indent: str, lines: Sequence[str]) -> None:
        at = self._line_starts[number]
        self._pending.append((at, at, "".join(f"{indent}{line}\n" for line in lines), 0))


def _lines(text: str) -> list[str]:
    """Return the lines as Python counts them. str.splitlines would also break at a form feed."""
    return re.findall(r".*\n", text)


def _last_line(node: Node) -> int:
    return node.end_lineno or node.lineno


def _is_preamble(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Import | ast.ImportFrom)
