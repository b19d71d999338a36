"""Combine the measurements of a run's processes into the run's metrics, peaks, timelines and phases.

`members_of` reads each process's measurements from its events, and renumbers its devices as the run numbers its GPUs.
`with_metrics` merges them: host metrics are the first Python process's, and a GPU's cover all processes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memcases.protocol.events import (
    Baseline,
    Ended,
    Entered,
    Joined,
    Left,
    Peaked,
    RealGpusSeen,
    SeenGpu,
    VirtualGpusSeen,
)
from memcases.protocol.metrics import OUTSIDE_TORCH, Metric, place_name
from memcases.protocol.roles import OTHER_PROCESSES
from memcases.protocol.shared_gpus import Figures, SharedGpus
from memcases.results.layout import Layout, TimelineTensor
from memcases.results.run import Gpu, Phase, Run
from memcases.runner.collect.event_log import Observations, ProcessLog

Metrics = dict[Metric, int]

_PEAKS = ("peak_allocated", "peak_reserved")
_NO_PYTHON = "The command started no Python that memcases could measure. Its host memory was sampled from outside."
_NO_SHARE = "NVML gave no measurement for this process, as is usual in a container, so gpuN.peak_process is left out."


@dataclass(frozen=True)
class Member:
    """A process of the run, with its own measurements. `gpus` has the run's number for each of its devices."""

    log: ProcessLog
    gpus: Sequence[int]
    metrics: Metrics
    # The virtual GPUs of its node, as all processes share them.
    node: SharedGpus | None = None

    def peak_on(self, gpu: int) -> int:
        return self.metrics.get(Metric("peak_allocated", gpu), 0)

    @property
    def used_a_gpu(self) -> bool:
        return any(map(self.peak_on, self.gpus))

    @property
    def own_gpu(self) -> int | None:
        """A rank's GPU: the only one that it sees, or the one that its local rank gives it."""
        if self.log.rank is None or not self.gpus:
            return None
        return self.gpus[(self.log.rank - self.log.started.first_gpu) % len(self.gpus)]


def by_rank(members: Sequence[Member]) -> dict[int, Member]:
    """Return the process of each live rank (one that really ran) of the last world.

    Where several processes have one rank, it is the one that takes the most GPU memory.
    """
    joined = [(member, each) for member in members if (each := member.log.last(Joined))]
    last = [member for member, each in joined if each.world == joined[-1][1].world]
    earlier = {member.log.id for member, _ in joined} - {member.log.id for member in last}
    found: dict[int, Member] = {}
    for member in (*last, *members):
        rank = member.log.rank
        if rank is not None and member.log.id not in earlier and (rank in found or not last or member in last):
            found[rank] = max(found.get(rank, member), member, key=lambda each: sum(map(each.peak_on, each.gpus)))
    return found


def members_of(observed: Observations, on_node: int, shared_by_node: Mapping[int, SharedGpus]) -> list[Member]:
    """Return a member for each process but the copied ranks. `shared_by_node` is keyed by each node's first GPU."""
    real = [gpu.uuid for gpu in _real_gpus(observed)]
    last_measurements = {
        process: dict(enumerate(figures, first))
        for first, node in shared_by_node.items()
        for process, figures in node.last_measurements().items()
    }
    members: list[Member] = []
    for log in (each for each in observed.logs if not each.is_mirrored):
        first = log.started.first_gpu
        gpus: Sequence[int] = range(first, first + on_node)
        if virtual := log.last(VirtualGpusSeen):
            gpus = [first + gpu for gpu in virtual.gpus]
        elif seen := log.last(RealGpusSeen):
            gpus = [real.index(gpu.uuid) if gpu.uuid else device for device, gpu in enumerate(seen.gpus)]
        metrics = _renumbered(_own_metrics(log.all(Left)), gpus)
        if Metric("peak") not in metrics and log is not observed.logs.first:
            metrics |= _without_last_reading(log, observed, last_measurements.get(log.id, {}))
        member = Member(log, gpus, metrics, shared_by_node.get(first))
        if members and not member.used_a_gpu:
            member = replace(member, metrics={metric: size for metric, size in metrics.items() if metric.card is None})
        members.append(member)
    return members


def with_metrics(run: Run, members: Sequence[Member], observed: Observations) -> Run:
    if not members:
        sampled = {str(Metric("family_peak")): observed.family_peak} if observed.family_peak else {}
        return replace(run, metrics=sampled, assumptions={**run.assumptions, "no-python": _NO_PYTHON})
    first, assumptions, real = members[0], dict(run.assumptions), _real_gpus(observed)
    if real:
        name = " and ".join(dict.fromkeys(gpu.name for gpu in real))
        run = replace(run, gpu=Gpu("real", name, len(real), min(gpu.total for gpu in real)))
    metrics = _phase_metrics(members)
    peaks: dict[str, Layout] = {}
    timeline: dict[str, list[list[float]]] = {}
    tensors: dict[str, list[TimelineTensor]] = {}
    for gpu in range(run.gpu.count):
        users = [member for member in members if member.peak_on(gpu)]
        metrics |= _gpu_metrics(gpu, users or [first])
        largest = max(users, key=lambda member: member.peak_on(gpu), default=first)
        if gpu in largest.gpus:
            device = largest.gpus.index(gpu)
            others = metrics.get(Metric("peak_allocated", gpu), 0) - largest.peak_on(gpu)
            for peaked in (each for each in largest.log.all(Peaked) if each.device == device):
                tensors[place_name(gpu)] = peaked.charted
                if peaked.layout:
                    held = {**peaked.layout.held, **({OTHER_PROCESSES: others} if others else {})}
                    peaks[place_name(gpu)] = replace(peaked.layout, held=held)
            if (ended := largest.log.last(Ended)) and ended.timelines:
                timeline[place_name(gpu)] = ended.timelines[device]
        if len(users) > 1:
            added = "" if largest.node else " Its peaks are the sums of theirs, which may not have come at one time."
            note = f"{len(users)} processes used GPU {gpu}. Its roles and timeline are those of {largest.log.name}."
            assumptions.setdefault("shared-card", note + added)
    shares = {Metric("peak_process", at): observed.shares.get(gpu.uuid or "", 0) for at, gpu in enumerate(real)}
    metrics |= {metric: size for metric, size in shares.items() if size}
    if real and not any(shares.values()):
        assumptions["nvml"] = _NO_SHARE
    if baseline := first.log.last(Baseline):
        timeline[place_name(None)] = _host_timeline(first.log, baseline, observed)
        if "host-peaks" in assumptions:
            metrics |= _sampled_peaks(first, baseline, timeline[place_name(None)])
    if Metric("peak") in metrics:
        metrics[Metric("family_peak")] = max(observed.family_peak, *map(_highest_rss, members))
    return replace(
        run,
        metrics=named(metrics),
        peaks=peaks,
        timeline=timeline,
        timeline_tensors=tensors,
        phases=_phases(members),
        assumptions=assumptions,
    )


def named(metrics: Metrics) -> dict[str, int]:
    return {str(metric): size for metric, size in metrics.items()}


def _parsed(sizes: Mapping[str, int]) -> Metrics:
    return {metric: size for name, size in sizes.items() if (metric := Metric.parse(name))}


def _real_gpus(observed: Observations) -> list[SeenGpu]:
    """Return the real GPUs in torch's order, as the process that saw the most of them has it."""
    lists = sorted((event.gpus for _, event in observed.logs.each(RealGpusSeen)), key=len, reverse=True)
    return list({gpu.uuid or device: gpu for gpus in lists for device, gpu in enumerate(gpus)}.values())


def _own_metrics(leaves: Sequence[Left]) -> Metrics:
    """Return one process's metrics, from its `Left` events.

    The process as a whole sends a second such event after its atexit functions, which can only raise its peaks.
    """
    last = next((at for at, left in enumerate(leaves) if not left.phase), len(leaves))
    metrics = _parsed({name: size for left in reversed(leaves[: last + 1]) for name, size in left.metrics.items()})
    for left in leaves[last + 1 :]:
        for metric, size in _parsed(left.metrics).items():
            if left.phase:
                metrics[metric] = size
            elif metric == Metric("peak"):
                metrics[metric] = max(metrics[metric], metrics[Metric("retained")] + size)
            elif metric.measure in _PEAKS or metric not in metrics:
                metrics[metric] = max(metrics.get(metric, 0), size)
    return metrics


def _renumbered(metrics: Metrics, gpus: Sequence[int]) -> Metrics:
    """Return the metrics under the run's GPU numbers.

    A process may have been read before CUDA was initialized and hid some of its devices. Those are dropped.
    """
    return {
        metric if metric.card is None else metric._replace(card=gpus[metric.card]): size
        for metric, size in metrics.items()
        if metric.card is None or metric.card < len(gpus)
    }


def _without_last_reading(log: ProcessLog, observed: Observations, gpus: Mapping[int, Figures]) -> Metrics:
    """Return the metrics of a terminated worker, from what `SharedGpus` kept and what the supervisor sampled."""
    metrics = {Metric(name, gpu): size for gpu, each in gpus.items() for name, size in each._asdict().items()}
    if (baseline := log.last(Baseline)) and (highest := observed.rss_peaks.get(log.started.pid)):
        metrics[Metric("peak")] = max(0, highest - baseline.rss)
    return metrics


def _phase_metrics(members: Sequence[Member]) -> Metrics:
    """Return all of the first process's metrics, and for each phase that only others opened, their highest."""
    metrics: Metrics = {}
    for member in members:
        first = member.log.started.first_gpu
        for metric, size in (member.metrics | _whole_gpus(member)).items():
            if member is members[0]:
                metrics[metric] = size
            elif metric.phase and (first or Metric("peak", phase=metric.phase) not in members[0].metrics):
                metrics[metric] = max(size, metrics.get(metric, size))
    # Ranks don't keep step, so only a GPU's own rank can say when a phase began and ended there.
    for member in by_rank(members).values():
        read = member.metrics | _whole_gpus(member)
        gpu = member.own_gpu
        metrics |= {key: size for key, size in read.items() if key.phase and gpu is not None and key.card == gpu}
    return metrics


def _whole_gpus(member: Member) -> Metrics:
    """Return what a process read of its node's GPUs in its phases, counting the memory of all processes."""
    shared = _parsed({name: size for left in member.log.all(Left) for name, size in left.shared.items()})
    first = member.log.started.first_gpu
    return {metric._replace(card=first + (metric.card or 0)): size for metric, size in shared.items()}


def _gpu_metrics(gpu: int, users: Sequence[Member]) -> Metrics:
    metrics, node = {}, users[0].node
    for measure in (*_PEAKS, "allocated", "reserved", "consumed", *OUTSIDE_TORCH, "peak_reserved_ahead"):
        metric = Metric(measure, gpu)
        if sizes := [member.metrics[metric] for member in users if metric in member.metrics]:
            metrics[metric] = sum(sizes)
            if node and measure in _PEAKS:
                metrics[metric] = max(getattr(node.of_run(gpu - users[0].log.started.first_gpu), measure), *sizes)
    least, peak = Metric("peak_allocated_least", gpu), Metric("peak_allocated", gpu)
    if any(least in member.metrics for member in users):
        # Processes needn't reach their peaks together, so only the largest is certain.
        metrics[least] = max(member.metrics.get(least, member.metrics.get(peak, 0)) for member in users)
    most = Metric("peak_allocated_most", gpu)
    if margins := [member.metrics[most] - member.metrics.get(peak, 0) for member in users if most in member.metrics]:
        metrics[most] = metrics.get(peak, 0) + sum(margins)
    return metrics


def _highest_rss(member: Member) -> int:
    whole = next((left for left in member.log.all(Left) if not left.phase), None)
    return whole.rss + member.metrics[Metric("peak")] if whole else 0


def _phases(members: Sequence[Member]) -> list[Phase]:
    """Return the phases of the first process that has any, and then those that only other ranks have."""
    log = next((member.log for member in members if member.log.last(Entered)), members[0].log)
    phases: dict[str, Phase] = {}
    for each in (log, *(member.log for member in by_rank(members).values())):
        for phase in _phases_of(each, members[0].log.last(Baseline)):
            phases.setdefault(phase.name, phase)
    return list(phases.values())


def _phases_of(log: ProcessLog, first: Baseline | None) -> list[Phase]:
    """Return one process's phases, with times on the first process's clock."""
    own = log.last(Baseline)
    shift = own.clock - first.clock if own and first else 0
    ends = {left.phase: round(left.time + shift, 4) for left in log.all(Left)}
    return [
        Phase(each.phase, round(each.time + shift, 4), ends.get(each.phase), each.allocations)
        for each in log.all(Entered)
    ]


def _host_timeline(log: ProcessLog, baseline: Baseline, observed: Observations) -> list[list[float]]:
    end = next((left.time for left in reversed(log.all(Left)) if not left.phase), observed.seconds)
    return [
        [round(clock - baseline.clock, 3), own - baseline.rss, total - baseline.rss]
        for clock, own, total in observed.timeline.points
        if baseline.clock <= clock <= baseline.clock + end
    ]


def _sampled_peaks(first: Member, baseline: Baseline, timeline: Sequence[Sequence[float]]) -> Metrics:
    """Return the host's metrics, with a phase's peak raised where samples exceed the kernel's high-water mark."""
    starts, peaks = {each.phase: each.time for each in first.log.all(Entered)}, dict(first.metrics)
    for left in first.log.all(Left):
        metric = Metric("peak", phase=left.phase)
        during = (own for time, own, _ in timeline if starts.get(left.phase, 0) <= time <= left.time)
        peaks[metric] = max([peaks[metric], *(int(own) + baseline.rss - left.rss for own in during)])
    return {metric: size for metric, size in peaks.items() if metric.card is None}
