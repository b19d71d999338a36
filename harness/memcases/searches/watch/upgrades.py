"""The environments that lead from a case's lock to the newest versions, upgrading one package at a time.

`Upgrades.newer` puts the packages in order, and `after(count)` upgrades the first `count`, so `watch` can bisect that.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from packaging.version import Version

from memcases.environments.locks import pins, resolve
from memcases.environments.releases import list_releases, why_left_out
from memcases.environments.requirements import package_of, unpinned
from memcases.environments.stack import Stack
from memcases.results.bisection import Difference
from memcases.runner.plan.environment_choice import LockedEnvironment

NEWEST = "newest"


class Upgrades:
    """Resolves the environments between a lock and the newest versions.

    `caps` keep packages below the newest. Nothing is resolved from the cache, where "newest" is a day old.
    """

    def __init__(self, stack: Stack, locked: LockedEnvironment, caps: Sequence[str] = ()) -> None:
        self._stack, self._caps = stack, caps
        self._wanted = [*map(unpinned, stack.requirements), *caps]
        self._resolved: dict[tuple[str, ...], LockedEnvironment] = {}
        self.locked = locked
        self.named = [package_of(requirement) for requirement in stack.requirements]

    def capped(self, package: str, version: str) -> Upgrades:
        return Upgrades(self._stack, self.locked, [*self._caps, f"{package}<={version}"])

    @functools.cached_property
    def newest(self) -> LockedEnvironment:
        lock = resolve(Stack(self._stack.python, self._wanted))
        return LockedEnvironment(", ".join([NEWEST, *self._caps]), self._stack.python, lock, self.named)

    @functools.cached_property
    def newer(self) -> list[Difference]:
        """The packages with newer versions, in upgrade order: torch, the case's own, then those that follow them."""
        found = [each for each in self.between(self.locked, self.newest) if each.before and each.after]
        return sorted(found, key=lambda each: (each.name != "torch", each.name not in self.named))

    def between(self, before: LockedEnvironment, after: LockedEnvironment) -> list[Difference]:
        old, new = self.pins_of(before), self.pins_of(after)
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        return [Difference(name, old.get(name), new.get(name)) for name in names]

    def pins_of(self, source: LockedEnvironment) -> dict[str, str]:
        """Return an environment's versions. A case's lock is resolved first, to drop other platforms' pins."""
        return pins((self._with({}) if source is self.locked else source).lock)

    def after(self, count: int) -> LockedEnvironment:
        """Return the lock with its first `count` packages upgraded, and whatever those take with them."""
        if count == 0:
            return self.locked
        return self.newest if count == len(self.newer) else self._with(self._first(count))

    def partly(self, count: int, version: str) -> LockedEnvironment:
        """Return the same as `after`, but with the last of those packages at `version`."""
        return self._with({**self._first(count), self.newer[count - 1].name: version})

    def _first(self, count: int) -> dict[str, str]:
        return {each.name: str(each.after) for each in self.newer[:count]}

    def _with(self, versions: Mapping[str, str]) -> LockedEnvironment:
        asked = tuple(f"{name}=={version}" for name, version in versions.items())
        if asked not in self._resolved:
            wanted = [*self._wanted, *asked] if asked else self._stack.requirements
            lock = resolve(Stack(self._stack.python, wanted), preferring=self.locked.lock)
            self._resolved[asked] = LockedEnvironment(
                ", ".join(asked[-1:]) or self.locked.label, self._stack.python, lock, self.named
            )
        return self._resolved[asked]


def releases_inside(package: str, before: str, after: str) -> list[str]:
    inside = (each for each in list_releases(package) if Version(before) < each.version < Version(after))
    return [str(each.version) for each in inside if not why_left_out(each)]


def day_of(package: str, version: str) -> str | None:
    return next((each.day for each in list_releases(package) if each.version == Version(version)), None)
