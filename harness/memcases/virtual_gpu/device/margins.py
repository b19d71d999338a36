"""The two ends of the range that blocks of estimated size give, and the warnings for a GPU that lies between them.

Such a block is allocated at its estimate. Its request's `margin` says by how much the real size may differ.
"""

from __future__ import annotations

from typing import Callable, Iterable

from memcases.profiler import call_sites
from memcases.sizes import format_size
from memcases.virtual_gpu.device.block_tags import Request


class Margins:
    """The margins on one GPU. `room` returns how much its allocator may have."""

    def __init__(self, room: Callable[[], int], warn: Callable[[str, str], None]) -> None:
        self._room, self._warn = room, warn
        # The upper end of the peak, or 0 if no block has had a margin.
        self.most = 0

    def may_reach(self, size: int) -> None:
        """Note that a real GPU may have this much allocated."""
        if size > self.most:
            self.most = size
            if size > self._room():
                self._warn(
                    "cudnn-workspace",
                    "What cuDNN takes for a recurrent layer is an estimate, and the GPU has no room for its upper end.",
                )

    def note_oom(self, needed: int, requests: Iterable[Request]) -> None:
        """Warn if the `needed` bytes may fit at the lower end. `requests` are the refused one and the live blocks'."""
        spare = sum(min(request.size, request.margin) for request in requests)
        if spare and needed - spare <= self._room():
            self._warn(
                "cudnn-recurrent",
                f"What cuDNN takes for a recurrent layer is an estimate. A real GPU may need up to "
                f"{format_size(spare)} less, and have room (at {call_sites.here()}).",
            )
