"""The fix that puts `torch.no_grad()` around model calls whose autograd graph no backward pass uses.

The run shows only that a graph went unused in the steps that were run. So `_GraphFlow` also reads the code after the
call, to see whether a later step could pass the output to a backward pass.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from memcases.protocol.trials import Place
from memcases.searches.advise.drafts import Applied, Draft
from memcases.searches.advise.evidence import SAME, Equivalence, depends, worst
from memcases.searches.advise.loops import forward_path, names_in
from memcases.searches.advise.side_effects import FUNCTIONS, read_first
from memcases.searches.advise.source_edits import Inapplicable, SourceFile, Spot, called, calls_in

_DIFFERENTIATES = ("backward", "manual_backward", "grad")
# The results of these calls and attributes have no autograd graph.
_WITHOUT_GRAPH = ("item", "detach", "tolist", "numpy", "argmax", "argmin", "size", "len", "shape", "data", "print")

# Each variable that may hold the graph, with a branch that the graph passed on its way there, if any.
_State = dict[str, str | None]


def no_grad(draft: Draft, level: int) -> Applied:
    forwards = draft.program.survey.forwards
    needed = {place for each in forwards if each.trained for place in each.stack}
    stacks: dict[Place, list[list[Place]]] = {}
    for stack in (each.stack for each in forwards if each.has_graph and not each.trained):
        if own := [place for place in stack if place not in needed]:
            stacks.setdefault(own[0], []).append(stack[stack.index(own[0]) :])
    if not stacks:
        raise Inapplicable("No model is called for a graph that no backward pass uses.")
    verdicts, errors = {}, []
    for place, reached_by in stacks.items():
        try:
            verdicts[place] = worst(*(_judge(draft, stack) for stack in reached_by))
        except Inapplicable as error:
            errors.append(error)
    if not verdicts:
        raise errors[0]
    for place in verdicts:
        source = draft.source(place.file)
        source.separate(place.line)
        source.wrap([spot.statement for spot in forward_path(source, place.line)[-1:]], "with torch.no_grad():")
        source.prepare("import torch")
    return Applied("no_grad for inference", worst(*verdicts.values()))


def _judge(draft: Draft, stack: list[Place]) -> Equivalence:
    """Follow a call's result through the code after it, which the run may not have reached, and out to its callers."""
    program = draft.program
    mentions = (re.search(r"backward\(|\bgrad\(", text) for text in program.survey.texts.values())
    if not program.trains and not any(mentions):
        return SAME
    for place in stack:
        source = draft.source(place.file)
        source.separate(place.line)
        if not (path := forward_path(source, place.line)):
            break
        flow = _GraphFlow(source, set(program.survey.texts) != {place.file})
        flow.follow(path)
        if flow.joins_later:
            raise Inapplicable(
                f"The graph of {source.place(path[-1].statement)} went unused in the steps that were run, but it "
                f"joins a backward pass through {flow.joins_later}."
            )
        if flow.escapes or not flow.is_returned:
            return worst(*(depends(f"a later step may need the graph that {each}") for each in flow.escapes))
    return depends(f"a later step may need the graph that {source.label}:{place.line} hands to a library")


@dataclass
class _GraphFlow:
    """A data-flow analysis of where a call's autograd graph can go within one function."""

    source: SourceFile
    # Whether the user's code has other files, whose functions can't be told from a library's.
    has_other_files: bool
    # A branch through which the graph reaches a backward pass.
    joins_later: str | None = None
    # A clause for each way in which the graph may be needed later.
    escapes: list[str] = field(default_factory=list)
    is_returned: bool = False

    def follow(self, path: list[Spot]) -> None:
        self._start = path[-1].statement
        state = self._follow_statement(self._start, {}, None)
        for spot in reversed(path):
            state = self._follow_block(spot.block[spot.index + 1 :], state, None)
            if isinstance(spot.parent, ast.For | ast.While):
                state |= self._follow_block(spot.block, self._follow_block(spot.block, state, None), None)
            if isinstance(spot.parent, FUNCTIONS):
                break

    def _follow_block(self, block: Sequence[ast.stmt], state: _State, branch: str | None) -> _State:
        for statement in block:
            parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            inner = [
                each
                for part in parts
                for name in ("body", "orelse", "finalbody")
                if (each := getattr(part, name, None))
            ]
            if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                continue
            if not inner:
                state = self._follow_statement(statement, state, branch)
            elif isinstance(statement, ast.With):
                state = self._follow_block(statement.body, state, branch)
            else:
                if isinstance(statement, ast.For) and self._graph_variables(statement.iter, state):
                    state = state | {each.id: branch for each in names_in([statement.target], ast.Store)}
                within = branch or f"the branch at {self.source.place(statement)}"
                for each in inner:
                    state = state | self._follow_block(each, state, within)
        return state

    def _follow_statement(self, statement: ast.stmt, state: _State, branch: str | None) -> _State:
        held, place = self._graph_variables(statement, state), self.source.place(statement)
        targets = [each.id for each in names_in([statement], ast.Store)]
        for function in self._own_functions(statement):
            if shared := [each.id for each in read_first([function]) if each.id in state]:
                self.escapes.append(f"`{function.name}` can read from `{shared[0]}`")
        is_start = statement is self._start
        if not held and not (is_start and not _ends_graph(getattr(statement, "value", statement))):
            is_replaced = not isinstance(statement, ast.AugAssign)
            return {name: each for name, each in state.items() if not (is_replaced and name in targets)}
        through = branch or next(filter(None, (state[name] for name in held)), None)
        if calls_in(statement, *_DIFFERENTIATES):
            self.joins_later = self.joins_later or through
            self.escapes.append(f"reaches the backward pass at {place}")
        elif not is_start and self._is_handed_on(statement):
            self.escapes.append(f"{place} hands to another function")
        self.is_returned |= any(isinstance(each, ast.Return | ast.Yield | ast.Lambda) for each in ast.walk(statement))
        stored = [each for each in ast.walk(statement) if isinstance(each, ast.Attribute | ast.Subscript)]
        holders: list[ast.expr] = [each.value for each in stored if isinstance(each.ctx, ast.Store)]
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            # As in `outputs.append(output)`.
            holders += [statement.value.func.value] if isinstance(statement.value.func, ast.Attribute) else []
        targets += [each.id for each in names_in(holders)]
        if set(targets) & self._shared_names():
            self.escapes.append(f"{place} keeps where other functions can reach it")
        return state | dict.fromkeys(targets, through)

    def _graph_variables(self, node: ast.AST, state: _State) -> list[str]:
        """Return the variables whose graph the node's value may have."""
        if _ends_graph(node):
            return []
        if isinstance(node, ast.Name):
            return [node.id] if node.id in state and isinstance(node.ctx, ast.Load) else []
        return [name for child in ast.iter_child_nodes(node) for name in self._graph_variables(child, state)]

    def _is_handed_on(self, statement: ast.stmt) -> bool:
        """Return whether the statement passes the graph to a user's function that may start a backward pass."""
        if any(calls_in(each, *_DIFFERENTIATES) for each in self._own_functions(statement)):
            return True
        is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
        return self.has_other_files and is_call and not calls_in(statement, "append", "extend")

    def _own_functions(self, statement: ast.stmt) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        names = set(map(called, calls_in(statement)))
        return [each for each in ast.walk(self.source.tree) if isinstance(each, FUNCTIONS) and each.name in names]

    def _shared_names(self) -> set[str]:
        """Return the variables that the enclosing function gets from outside: its parameters, and globals."""
        around = [
            each for each in ast.walk(self.source.tree) if isinstance(each, FUNCTIONS) and self._start in ast.walk(each)
        ]
        if not around:
            return set()
        declared = (each for each in ast.walk(around[-1]) if isinstance(each, ast.Global | ast.Nonlocal))
        used, assigned = ({each.id for each in names_in(around[-1].body, kind)} for kind in (ast.Load, ast.Store))
        return (used - assigned) | {name for each in declared for name in each.names}


def _ends_graph(node: ast.AST) -> bool:
    name = called(node) if isinstance(node, ast.Call) else getattr(node, "attr", None)
    return name in _WITHOUT_GRAPH or isinstance(node, ast.Compare)
