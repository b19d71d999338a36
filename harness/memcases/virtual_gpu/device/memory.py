"""One virtual GPU's memory: its allocator, a timeline of its use, and the blocks that were live at the peak.

No snapshot is taken at a peak. Allocations are numbered, so the peak's blocks are the live ones numbered up to it, plus
those that have been freed since. Once a block is used on a second stream, a second allocator (`ahead`) shows what would
happen if the host ran far ahead of the GPU. native/device_memory.h has the fast paths.
"""

from __future__ import annotations

import re
from typing import Any, Callable

from memcases.allocator.caching import CachingAllocator, OutOfMemory
from memcases.allocator.run_ahead import RunAheadAllocator
from memcases.analysis.snapshots.saved_gpu import trace_of_segments
from memcases.analysis.timeline import Timeline
from memcases.profiler import call_sites
from memcases.profiler.roles.scan import TensorRoles
from memcases.protocol.recording import Recording
from memcases.sizes import format_size
from memcases.virtual_gpu.device.block_tags import Request, Tag, use_of
from memcases.virtual_gpu.native.backend import Backend

CUDNN_WORKSPACE = "cuDNN workspace"
# TorchScript's fusers never fuse a library's kernel.
_NEVER_FUSED = re.compile(r"mm$|convolution|attention|workspace|cudnn")
_WITH_FAST_PATH = "allocate", "free"


class DeviceMemory:
    """Allocates and frees on one GPU, and keeps the history that reports need."""

    __slots__ = (
        "_departed",
        "_is_direct",
        "_peak_step",
        "_step",
        "_timeline",
        "_warn",
        "_warned",
        "ahead",
        "allocator",
        "announce",
        "least_peak",
        "peak",
        "perhaps_fused",
    )

    def __init__(self, allocator: CachingAllocator, warn: Callable[[str, str], None]) -> None:
        self.allocator, self._warn = allocator, warn
        # Whether our fast paths may call the allocator's directly, which would bypass a subclass's methods.
        self._is_direct = all(
            getattr(type(allocator), name) is getattr(CachingAllocator, name) for name in _WITH_FAST_PATH
        )
        # Until a block is used on a second stream, it makes no difference how far the host runs ahead.
        self.ahead: RunAheadAllocator | None = None
        # Told of each change in what is allocated, once other processes may need to know.
        self.announce: Callable[[int], None] | None = None
        self._warned = False
        self._timeline = Timeline()
        self._step = self._peak_step = self.peak = 0
        # The peak without the blocks that a real GPU may never ask for.
        self.least_peak = 0
        self.perhaps_fused = False
        # The blocks that were live at the peak, and have since been freed.
        self._departed: list[tuple[Tag, int]] = []

    @property
    def used(self) -> bool:
        return self._step > 0

    @property
    def allocations(self) -> int:
        return self._step

    def allocate(self, request: Request, stream: int, site: call_sites.Site, role: str | None) -> int:
        allocator, step = self.allocator, self._step + 1
        tag = Tag(request, site, step, role)
        try:
            address = allocator.allocate(request.size, stream, tag)
        except OutOfMemory:
            if self.ahead and self.ahead.follow_allocation(None, request.size, stream):
                self._warn_of_timing(f"{format_size(request.size)} was refused at {call_sites.here()}, but fits")
            raise
        if self.ahead and not self.ahead.follow_allocation(address, request.size, stream):
            self._warn_of_timing(f"CUDA runs out of memory at {call_sites.here()}, for {format_size(request.size)},")
        self._step, allocated = step, allocator.allocated
        self._timeline.add(step, allocated, allocator.reserved, tag)
        if allocated > self.least_peak:
            self._note_peak(request, allocated)
        if self.announce:
            self.announce(allocated)
        return address

    def _note_peak(self, request: Request, allocated: int) -> None:
        if allocated > self.peak:
            self.peak, self._peak_step, self._departed = allocated, self._step, []
        if request.op != CUDNN_WORKSPACE and not self.may_fuse(request):
            self.least_peak = allocated

    def live_requests(self) -> list[Request]:
        live: list[Any] = list(self.allocator.live_blocks())
        return [block.tag.request for block in live]

    def margin_at_peak(self) -> int:
        """Return by how much the blocks that were live at the peak may be larger on a real GPU."""
        live: list[Any] = list(self.allocator.live_blocks())
        tags = [*(block.tag for block in live), *(tag for tag, _ in self._departed)]
        return sum(tag.request.margin for tag in tags if tag.step <= self._peak_step)

    def revive(self, address: int, size: int, before: Tag) -> None:
        """Bring back a block of a CUDA graph's pool, as it was when the graph was recorded."""
        self._step += 1
        tag = Tag(before.request, before.site, self._step, before.role)
        self.allocator.revive(address, size, before.request.size, tag)

    def may_fuse(self, request: Request) -> bool:
        return self.perhaps_fused and not _NEVER_FUSED.search(request.op)

    def free(self, address: int) -> None:
        tag: Any
        tag, size = self.allocator.free(address)
        if tag.step <= self._peak_step:
            self._departed.append((tag, size))
        if self.ahead:
            self.ahead.follow_free(address)
        if self.announce:
            self.announce(self.allocator.allocated)

    def record_stream(self, address: int, stream: int, backend: Backend) -> None:
        if stream != self.allocator.block(address).stream:
            self.ahead = self.ahead or RunAheadAllocator(self.allocator, backend.work_given, backend.work_finished)
            self.ahead.follow_use(address, stream)
            self.allocator.record_stream(address, stream)

    def check_room_ahead(self) -> None:
        """Warn if a host that runs ahead would have no room. Call it when memory is taken outside the allocator."""
        if self.ahead and self.ahead.reserved > self.allocator.capacity:
            self._warn_of_timing(f"NCCL finds no room for its buffers at {call_sites.here()}")

    def _warn_of_timing(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn("host-lead", f"The verdict depends on timing: {what} if the host runs far ahead of the GPU.")

    def recording(self, roles: TensorRoles, with_peak: bool) -> Recording:
        """Return the live blocks and their uses, and with `with_peak` also those of the peak and the timeline."""
        trace, blocks = trace_of_segments(self.allocator.segments())
        uses = {~address: use_of(block["tag"], address, roles) for address, block in blocks.items()}
        if not with_peak:
            return Recording(trace, uses, has_claims=True)
        live: list[Any] = list(self.allocator.live_blocks())
        kept = [(block.size, uses[~block.address]) for block in live if block.tag.step <= self._peak_step]
        kept += [(size, use_of(tag, None, roles)) for tag, size in self._departed]
        addresses = {block.tag.step: block.address for block in live}
        charted = {
            tag.step: (tag.request.size, use_of(tag, addresses.get(tag.step), roles)) for tag in self._timeline.causes
        }
        return Recording(trace, uses, has_claims=True, peak_allocated=self.peak, kept_peak=kept, charted=charted)

    def timeline(self) -> list[list[float]]:
        return [*self._timeline.points, [self._step + 1, self.allocator.allocated, self.allocator.reserved]]
