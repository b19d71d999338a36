"""The binary search for the largest value that fits. A `probe` callback does the measuring.

`next_probes` predicts which values a search will probe next, so that they can be run in parallel.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Final, Literal, TypeVar

T = TypeVar("T")

# A workload that can't be judged this often is broken, and every further try may cost a whole time-out.
MOST_UNJUDGED = 4
# The run didn't crash, but its verdict is unknown. Larger values are no likelier to fit, so the search looks below.
DOUBTFUL: Final = "doubtful"

# None is for a crash or a time-out.
Answer = bool | Literal["doubtful"] | None


@dataclass(frozen=True)
class Bracket:
    """The largest value seen to fit, and the smallest above it seen not to. It is `settled` if they are adjacent."""

    fits: int | None
    fails: int | None
    settled: bool


def search(low: int, high: int, probe: Callable[[int], Answer]) -> Bracket:
    """Probe both ends, then bisect. The search steps around a value whose answer is None."""
    seen = {value: probe(value) for value in dict.fromkeys((low, high))}
    while True:
        fits = max((value for value, answer in seen.items() if answer is True), default=low - 1)
        fails = min((value for value, answer in seen.items() if answer is False and value > fits), default=high + 1)
        value = _next_value(fits, fails, seen)
        if value is None:
            return Bracket(fits if fits >= low else None, fails if fails <= high else None, fails == fits + 1)
        seen[value] = probe(value)


def search_near(guess: int, low: int, high: int, probe: Callable[[int], Answer]) -> Bracket:
    """Start at `guess`, move away from it in doubling strides until the answer changes, then bisect."""
    probe = cache(probe)
    near = min(max(guess, low), high)
    fits = probe(near) is True
    stride = max(1, near // 8) * (1 if fits else -1)
    while (far := min(max(near + stride, low), high)) != near and (probe(far) is True) == fits:
        near, stride = far, 2 * stride
    return search(min(near, far), max(near, far), probe)


def _next_value(fits: int, fails: int, seen: Mapping[int, Answer]) -> int | None:
    unjudged = sorted(value for value, answer in seen.items() if answer is None)
    if len(unjudged) >= min(len(seen), MOST_UNJUDGED):
        return None
    doubtful = sorted(value for value, answer in seen.items() if answer == DOUBTFUL and fits < value < fails)
    if doubtful[:1] == [min(seen)]:
        # The bottom of the range may have a doubt of its own. A second one shows that it is the program's.
        if doubtful[1:]:
            return None
        fits = doubtful.pop()
    ceiling = min([fails, *doubtful])
    marks = [fits, *(value for value in unjudged if fits < value < ceiling), ceiling]
    below, above = max(pairwise(marks), key=lambda gap: gap[1] - gap[0])
    return (below + above) // 2 if above - below > 1 else None


class _NotProbed(Exception):
    """Stops a replayed search at the first value that has no answer yet."""

    pass


def next_probes(
    search: Callable[[Callable[[int], T]], object], seen: Mapping[int, T], guesses: Sequence[T], count: int
) -> list[int]:
    """Return up to `count` values that a search may probe next, the soonest first.

    The search is replayed on the answers in `seen`, and then with each of `guesses` as the answer for each new value.
    """
    found: dict[int, None] = {}
    scenarios = deque([seen])

    def recall(value: int) -> T:
        if value not in known:
            raise _NotProbed(value)
        return known[value]

    while scenarios and len(found) < count:
        known = scenarios.popleft()
        try:
            search(recall)
        except _NotProbed as wanted:
            found[wanted.args[0]] = None
            scenarios.extend({**known, wanted.args[0]: guess} for guess in guesses)
    return list(found)
