"""Warn when a placeholder value may have made the program skip work, and say what a further run could try.

A warning is issued as soon as a placeholder may keep some lines from running (dependents.py finds them). It is
withdrawn once those lines are seen to run, or a loop reaches its last iteration. Start at `SkippedWork.follow`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections import Counter
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any, Iterator, Literal, NamedTuple, Sequence

from memcases.profiler import call_sites
from memcases.protocol.events import Untried, Warned, Withdrawn
from memcases.protocol.variations import Force
from memcases.results.run import RunWarning
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.values.branches import Branch
from memcases.virtual_gpu.values.data_flow import Kind
from memcases.virtual_gpu.values.dependents import MOST_READS, Dependents, Loop, Work, dependents_at
from memcases.virtual_gpu.values.scope import local_variables
from memcases.virtual_gpu.values.syntax import called

# Watching for lines to run slows each allocation, so it lasts for only so many after a new warning, and for so many
# after a read in a loop that has no other end. An arm that runs later is left to a further run.
_MOST_WATCHED, _WATCHED_AFTER_A_TURN = 20_000, 50
# A test of the clock is forced this often, after as many turns. Forcing it in every step would take too long.
_TIMES_DUE = 2
_PLAIN = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.BinOp,
    ast.UnaryOp,
    ast.operator,
    ast.USub,
    ast.Load,
)


class Outlook(NamedTuple):
    """What depends on a value that is being read.

    `progress` is the fraction of its iterations that a loop which the value can end has finished. `reads` counts this
    line's reads within a `while` loop that the value can end, which `is_endless` if nothing else can.
    """

    progress: float = 0.0
    reads: int = 0
    is_endless: bool = False
    sets_size: bool = False
    may_end_loop: bool = False


class _Place(NamedTuple):
    file: str
    lines: range


_Receivers = Sequence["tuple[FrameType, Dependents | None]"]


class SkippedWork:
    """Issues and withdraws the warnings of one process."""

    def __init__(self, devices: VirtualDevices) -> None:
        self._virtual_devices = devices
        # The warnings, by what each is about. A withdrawn one is None.
        self._warnings: dict[object, RunWarning | None] = {}
        self._awaited: dict[_Place, list[object]] = {}
        self._reads: dict[_Place, Counter[str]] = {}
        self._last_iteration: dict[_Place, int] = {}
        self._found: dict[tuple[int, int, Kind, bool], tuple[CodeType, Dependents | None]] = {}
        self._left_to_watch = 0

    def warn(
        self,
        about: object,
        warning: RunWarning,
        kind: Literal["branch", "callback", "values", "routing", "none"],
        line: str,
        stand_in: str = "",
        forces: Sequence[Force] = (),
    ) -> None:
        if about not in self._warnings:
            sentence = warning.sentence.replace("{here}", call_sites.here())
            self._warnings[about] = warning = RunWarning(warning.name, sentence, warning.settled_by)
            self._virtual_devices.events.emit(Warned(warning))
            self._virtual_devices.events.emit(Untried(warning, kind, line, stand_in, list(forces)))

    def withdraw(self, about: object) -> None:
        if warning := self._warnings.get(about):
            self._virtual_devices.events.emit(Withdrawn(warning))
        self._warnings[about] = None

    def receivers(self, reader: FrameType | None, kind: Kind) -> _Receivers:
        """Return the reader, and each function of the user's that the value may be returned to."""
        found, is_plain = [], True
        for frame in _outwards(reader):
            is_users = call_sites.is_users(frame)
            if frame is reader or is_users:
                # The code is kept with its entry, so that no other gets its id.
                key = id(frame.f_code), frame.f_lasti, kind, is_plain
                if key not in self._found:
                    self._found[key] = frame.f_code, dependents_at(frame, kind, is_plain)
                dependents = self._found[key][1]
                found.append((frame, dependents))
                if dependents and not dependents.returned:
                    break
                # What a library returns is seldom the very integer that it read.
                kind = dependents.returned if dependents and dependents.returned and is_users else "float"
                is_plain = bool(dependents and dependents.returns_plain)
            else:
                is_plain = False
        return found

    def follow(self, receivers: _Receivers, line: str) -> Outlook:
        """Count a read in the loops that it can end, and return its outlook."""
        outlook = Outlook(sets_size=any(found and found.sets_size for _, found in receivers))
        for frame, loop, place in _loops_of(receivers):
            outlook = outlook._replace(may_end_loop=True)
            if (isinstance(loop.node, ast.While) or loop.has_no_other_end) and not outlook.reads:
                self._reads.setdefault(place, Counter())[line] += 1
                self._watch(_WATCHED_AFTER_A_TURN if loop.has_no_other_end else 0)
                outlook = outlook._replace(reads=self._reads[place][line], is_endless=loop.has_no_other_end)
            if call_sites.is_users(frame):
                outlook = outlook._replace(progress=self._follow_loop(frame, loop, place) or outlook.progress)
        return outlook

    def doubt(self, receivers: _Receivers, line: str, value: str, branch: Branch | None, truth: bool) -> None:
        """Warn of what a value may keep from running. `branch` is its test in the reader, whose term has `truth`."""
        stand_in, settled_by = f"--stand-in {line}={value}", f"--stand-in {line}=VALUE"
        reader = receivers[0][0] if receivers else None

        def is_taken(frame: FrameType, force: Force) -> bool:
            is_ours = branch and branch.decides and frame is reader and force.line == branch.line
            return bool(branch and is_ours and force.outcome == (truth != branch.negated))

        def is_doubted(frame: FrameType, force: Force) -> bool:
            """A library's own tests are followed only where the value is at once seen to skip work."""
            skips = branch and frame is reader and force.line == branch.line and branch.arms[truth].skips
            return bool(call_sites.is_users(frame) or skips)

        for frame, found in receivers:
            if found is None and frame is reader and call_sites.is_users(frame):
                said = "Unknown data was read at {here}, which has no source to show what depends on it."
                self.warn(
                    line, RunWarning("skipped-work", f"{said} Run the program from a file.", settled_by), "none", line
                )
            for work in found.work if found else ():
                about = work.force.test, work.force.outcome, work.lines
                if is_taken(frame, work.force) and not work.force.stays:
                    self.withdraw(about)
                elif about not in self._warnings and not is_taken(frame, work.force) and is_doubted(frame, work.force):
                    self._await(about, work, line, stand_in)
        for frame, loop, place in _loops_of(receivers):
            stays = [each for each in loop.stays if not is_taken(frame, each) and is_doubted(frame, each)]
            if stays and (place, "ended") not in self._warnings:
                said = (
                    f"A stand-in for unknown data at {{here}} may have ended the loop at "
                    f"{_name(place.file, place.lines[0])} early, at {_name(place.file, stays[0].line)}. "
                    "If later turns need more, so does the program."
                )
                self.warn(
                    (place, "ended"), RunWarning("early-stop", said, settled_by), "branch", line, stand_in, loop.stays
                )

    def doubt_clock(self, reader: FrameType) -> None:
        """Warn of the work that waits for the clock, which `reader` is reading."""
        receivers = [found for _, found in self.receivers(reader, "float") if found]
        if not any(found.is_compared for found in receivers):
            return
        for work in (work for found in receivers for work in found.work if not work.force.stays):
            if (about := (work.force.test, work.force.outcome, work.lines)) not in self._warnings:
                force = replace(work.force, after=_TIMES_DUE, most=_TIMES_DUE)
                self._await(about, work._replace(force=force), _name(reader.f_code.co_filename, reader.f_lineno), "")

    def _await(self, about: object, work: Work, line: str, stand_in: str) -> None:
        """Warn of work until it is seen to run. Only the clock has no `stand_in`."""
        source, settled_by = ("unknown data", f"--stand-in {line}=VALUE") if stand_in else ("the clock", "")
        if work.lines:
            self._awaited.setdefault(_Place(work.file, work.lines), []).append(about)
            self._watch(_MOST_WATCHED)
        where = f" at {_name(work.file, work.lines[0])}" if work.lines else ""
        said = (
            f"The test at {_name(work.file, work.force.line)} depends on {source}, and the work{where} that "
            f"follows when it is {work.force.outcome} wasn't seen to run, so the program may need more."
        )
        self.warn(about, RunWarning("skipped-work", said, settled_by), "branch", line, stand_in, [work.force])

    def _follow_loop(self, frame: FrameType, loop: Loop, place: _Place) -> float:
        """Withdraw a loop's warning at its last iteration. Return the fraction of it that has run."""
        turn, turns = _iteration(frame, loop) or (0, 0)
        # A value may be read only every few iterations.
        stride = max(1, turn - self._last_iteration.get(place, turn))
        self._last_iteration[place] = turn
        is_cut_off = loop.has_no_other_end and any(reads > MOST_READS for reads in self._reads.get(place, {}).values())
        if is_cut_off or (turns and turn + stride >= turns):
            self.withdraw((place, "ended"))
        return turn / turns if turns else 0.0

    def _watch(self, allocations: int) -> None:
        """Have `see_running_lines` called before at least so many more allocations."""
        was_watching, self._left_to_watch = self._left_to_watch > 0, max(self._left_to_watch, allocations)
        if self._left_to_watch > 0 and not was_watching:
            self._virtual_devices.on_request.append(self._on_request)

    def _on_request(self, *request: object) -> None:
        self.see_running_lines()
        self._left_to_watch = self._left_to_watch - 1 if self._awaited or self._reads else 0
        if self._left_to_watch <= 0 and self._on_request in self._virtual_devices.on_request:
            self._virtual_devices.on_request.remove(self._on_request)

    def see_running_lines(self) -> None:
        """Withdraw the warnings about lines that are running now."""
        files = {place.file for place in (*self._awaited, *self._reads)}
        if not files:
            return
        frames = (*_outwards(sys._getframe(1)), *_outwards(call_sites.main_threads_frame()))
        running = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames if frame.f_code.co_filename in files]

        def is_running(place: _Place) -> bool:
            return any(file == place.file and line in place.lines for file, line in running)

        for place in [place for place in tuple(self._awaited) if is_running(place)]:
            for about in self._awaited.pop(place, ()):
                self.withdraw(about)
        self._reads = {place: reads for place, reads in tuple(self._reads.items()) if is_running(place)}


def _loops_of(receivers: _Receivers) -> Iterator[tuple[FrameType, Loop, _Place]]:
    for frame, found in receivers:
        for loop in found.loops if found else ():
            yield frame, loop, _Place(frame.f_code.co_filename, range(loop.node.lineno, loop.node.end_lineno + 1))


def _name(file: str, line: int) -> str:
    return str(call_sites.line_at(file, line, ""))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _iteration(frame: FrameType, loop: Loop) -> tuple[int, int] | None:
    """Return a loop's current iteration and their number, if it runs over range() or enumerate(), or has a counter."""
    with local_variables(frame) as variables, contextlib.suppress(Exception):
        value = functools.partial(_value, frame.f_globals, variables)
        if isinstance(loop.node, ast.While):
            turn, turns = map(value, loop.counter or ())
            return (turn, turns) if type(turn) is type(turns) is int and turn <= turns else None
        over, counter = _without_tqdm(loop.node.iter), loop.node.target
        if called(over) == "enumerate":
            first = sum(value(node) for node in (*over.args[1:], *(keyword.value for keyword in over.keywords)))
            return value(counter.elts[0]) - first, len(value(_without_tqdm(over.args[0])))
        numbers = range(*map(value, over.args)) if called(over) in ("range", "trange") else value(over)
        if isinstance(numbers := getattr(numbers, "iterable", numbers), range):
            return numbers.index(int(value(counter))), len(numbers)
    return None


def _value(names: dict[str, Any], variables: Any, node: Any) -> Any:
    """Evaluate an expression. As a closure that calls itself, this would keep the program's tensors until gc runs."""
    if called(node) == "len":
        return len(_value(names, variables, node.args[0]))
    return eval(_compiled(node), names, variables)


def _without_tqdm(node: Any) -> Any:
    return node.args[0] if called(node) == "tqdm" and node.args else node


@functools.lru_cache(maxsize=256)
def _compiled(node: Any) -> CodeType:
    """Compile an expression that only looks things up, or the target of a `for`."""
    if isinstance(node, ast.Name):
        node = ast.copy_location(ast.Name(node.id, ast.Load()), node)
    if not all(isinstance(each, _PLAIN) for each in ast.walk(node)):
        raise ValueError("it may do more than look things up")
    return compile(ast.Expression(node), "<loop>", "eval")
