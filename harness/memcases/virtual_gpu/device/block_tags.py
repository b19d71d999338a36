"""The tag that the virtual GPU keeps on each block: its op, its line of code and its memory category.

The memory category, or role, is what results group memory by: parameters, gradients, optimizer state and so on. A
module or an optimizer "claims" a block by setting the role in its tag.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from memcases.analysis.roles import winning_role
from memcases.profiler import call_sites
from memcases.profiler.roles.hooks import RoleHooks
from memcases.profiler.roles.logits import LogitWidths
from memcases.profiler.roles.scan import TensorRoles, type_name
from memcases.protocol.recording import Activity, Use
from memcases.protocol.roles import OTHER

if TYPE_CHECKING:
    from memcases.profiler.profiler import Profiler
    from memcases.virtual_gpu.device.gpus import VirtualDevices

_logit_widths = LogitWidths()


class Request(NamedTuple):
    """One allocation that an op asks for. `shape` and `dtype` are None where it isn't a tensor, or C++ made it.

    Where `size` is an estimate, `margin` is by how many bytes the real size may differ. See margins.py.
    """

    op: str
    size: int
    shape: Any = None
    dtype: Any = None
    workspace: bool = False
    margin: int = 0


class Tag:
    """Where, when and for what a block was allocated.

    `step` counts the GPU's allocations up to this one. `role` is the claim that a module or an optimizer has made on
    the block. Until then it is the role that the calling code implies, or OTHER during an optimizer's step, or None.
    """

    __slots__ = ("frames", "request", "role", "site", "step")

    def __init__(self, request: Request, site: call_sites.Site, step: int, role: str | None) -> None:
        self.request = request
        self.site = site
        self.step = step
        self.role = role
        self.frames: Any = None


def follow_roles(torch: Any, devices: VirtualDevices, profiler: Profiler) -> None:
    """Hook modules and optimizers, so that they claim their tensors' blocks."""

    def claim(role: str, tensors: dict[int, Any]) -> None:
        for address in tensors:
            tag = devices.block(address).tag
            if tag.role != role:
                tag.role = winning_role(tag.role, role)

    def in_optimizer(stepping: bool) -> None:
        devices.in_optimizer = stepping
        # A model's first call may begin in another module than all later ones, as under FSDP.
        if stepping and profiler.events.step == 0:
            devices.forget_modules()

    def meet(module: Any) -> None:
        claims.meet(module)
        _logit_widths.meet(module)

    claims = RoleHooks(torch, claim)
    claims.follow_training(in_optimizer)
    # A model that is built on a GPU may be sharded, and so freed, before it is first moved or called.
    claims.follow_registration(lambda: profiler.world is not None)
    devices.claims, devices.meet_module = claims, meet


def use_of(tag: Tag, address: int | None, roles: TensorRoles) -> Use:
    """Return what a block is used for, as results store it. `address` is None if it has since been freed."""
    request = tag.request
    origin = call_sites.describe(request.op, tag.site, roles.module_names)
    if address in roles.owners:
        owner = roles.owners[address]
        return Use.owned(owner, origin)._replace(claim=winning_role(tag.role, owner.role))
    seen = {
        Activity.TAKING_WORKSPACE: request.workspace,
        Activity.MODULE_CALL: tag.site.module is not None,
        Activity.OPTIMIZER_STEP: tag.role == OTHER,
    }
    use = Use(origin, frozenset(filter(seen.get, seen)), claim=None if tag.role == OTHER else tag.role)
    if request.shape is None:
        return use
    shape, dtype = list(request.shape), type_name(request.dtype)
    return use._replace(shape=shape, dtype=dtype, is_logits=_logit_widths.are_logits(request.op, shape, dtype))
