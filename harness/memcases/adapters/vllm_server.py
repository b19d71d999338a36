"""vLLM's HTTP server in a trial run: it gets its worst load, and is then stopped, as Ctrl-C would stop it.

A server that is the whole command listens on no port that anyone knows. One that a script has started may have clients,
so it serves them on loopback, and stops only once they have left it alone for a while.
"""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from typing import Any, Callable

from memcases.adapters import when_imported
from memcases.adapters.vllm_engine import can_adapt
from memcases.patching import patches
from memcases.profiler.profiler import Profiler
from memcases.protocol.events import Busy

_IDLE_SECONDS, _POLL_SECONDS = 60, 0.1
# With asynchronous scheduling, two steps are under way at once. The third token comes from a step of decoding alone.
_NEW_TOKENS = 3
_USUAL_BLOCK = 16
_PROFILE_AGAIN = "memcases_profile_again"
_LOADED = (
    "vLLM's server was stopped after one request of {length:,} tokens, and then {count:,} at once that filled a step. "
    "Requests for logprobs, penalties that aren't the model's defaults, or structured output can take more."
)


def _is_whole_command(profiler: Profiler) -> bool:
    """Return whether the runner started this process itself, which it does in a new session."""
    return profiler.is_first and os.getsid(0) == os.getpid()


@when_imported("vllm.entrypoints.launcher")
def _serve_briefly(launcher: Any, profiler: Profiler) -> None:
    def briefly(serve: Callable[..., Any]) -> Callable[..., Any]:
        async def load_and_serve(app: Any, *arguments: Any, **keywords: Any) -> Any:
            if engine := getattr(app.state, "engine_client", None):
                profiler.events.emit(Busy("vLLM's server is ready, and is given its worst load"))
                await _give_worst_load(engine, profiler)
                profiler.events.emit(Busy(None))
            stopping = asyncio.ensure_future(_stop_when_idle(app, profiler))
            try:
                return await serve(app, *arguments, **keywords)
            finally:
                stopping.cancel()

        return load_and_serve

    if profiler.job.is_trial and can_adapt(profiler, launcher, "serve_http"):
        patches.wrap(launcher, "serve_http", briefly)
        _bind_to_loopback(profiler)


@when_imported("vllm.v1.worker.gpu_worker")
def _offer_profile(module: Any, profiler: Profiler) -> None:
    """Let the server repeat vLLM's profile, which has the largest images or sounds, beside the KV cache and graphs."""

    def profile_again(worker: Any) -> None:
        import torch

        with torch.inference_mode():
            worker.model_runner.profile_run()

    if profiler.job.is_trial and hasattr(module, "Worker"):
        setattr(module.Worker, _PROFILE_AGAIN, profile_again)


def _bind_to_loopback(profiler: Profiler) -> None:
    """Have this process bind only to loopback. It can't share a port either, as vLLM would with a real server."""
    bind, loopbacks = socket.socket.bind, {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}

    def bind_to_loopback(self: socket.socket, address: Any) -> None:
        if self.family in loopbacks:
            is_server = self.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
            address = (loopbacks[self.family], 0 if is_server and _is_whole_command(profiler) else address[1])
        bind(self, address)

    patches.replace(socket.socket, "bind", bind_to_loopback)


async def _stop_when_idle(app: Any, profiler: Profiler) -> None:
    while not getattr(getattr(app.state, "server", None), "started", False):
        await asyncio.sleep(_POLL_SECONDS)
    state, clock = app.state.server.server_state, asyncio.get_running_loop().time
    requests, deadline = 0, clock() + (0 if _is_whole_command(profiler) else _IDLE_SECONDS)
    while clock() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        if state.tasks or state.total_requests != requests:
            requests, deadline = state.total_requests, clock() + _IDLE_SECONDS
    os.kill(os.getpid(), signal.SIGTERM)


async def _give_worst_load(engine: Any, profiler: Profiler) -> None:
    """Send the longest request, and then as many at once as a step takes, with all the tokens that it takes."""
    model, scheduler = engine.model_config, engine.vllm_config.scheduler_config
    # vLLM keeps one block of the KV cache unused. At the limit of its check, a longer request would wait for ever.
    block = engine.vllm_config.cache_config.block_size or _USUAL_BLOCK
    longest = max(1, model.max_model_len - block - _NEW_TOKENS)
    count = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    await _request_together(engine, [longest])
    await _request_together(engine, [min(longest, scheduler.max_num_batched_tokens // count)] * count)
    if model.is_multimodal_model:
        await engine.collective_rpc(_PROFILE_AGAIN)
    profiler.assume("vllm-load", _LOADED.format(length=longest + _NEW_TOKENS, count=count))


async def _request_together(engine: Any, lengths: list[int]) -> None:
    """Queue prompts of these lengths while the scheduler is paused, so that every run batches them alike."""
    parameters = await _parameters(engine)
    await engine.pause_generation(mode="keep", clear_cache=False)
    queues = []
    for number, length in enumerate(lengths):
        name = f"memcases-{len(lengths)}-{number}"
        # The salt keeps one prompt from finding another's prefix in the cache.
        prompt = {"type": "token", "prompt_token_ids": [0] * length, "cache_salt": name}
        queues.append(await engine.add_request(name, prompt, parameters.clone()))
    await engine.resume_generation()
    for queue in queues:
        while not (await queue.get()).finished:
            pass


async def _parameters(engine: Any) -> Any:
    """Return what a request has that sets no option but top-k and top-p, with which vLLM profiles its sampler."""
    from vllm import PoolingParams, SamplingParams

    if engine.model_config.runner_type == "pooling":
        return PoolingParams(task=(await engine.get_supported_tasks())[0])
    defaults = engine.model_config.get_diff_sampling_param()
    ours = {"temperature": 0.5, "top_p": 0.9, "top_k": 50, "max_tokens": _NEW_TOKENS}
    return SamplingParams(**{**defaults, **ours}, ignore_eos=True, detokenize=False)
