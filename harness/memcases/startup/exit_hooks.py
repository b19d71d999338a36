"""Takes the last reading however a process ends: at its last line, in a thread or a task, or by `os._exit`.

Each way out of Python is hooked, and all lead to `ExitHooks.finish`, which decides the ending once. An OOM in a thread,
or in a future whose result nobody reads, still counts as the run's OOM.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dis
import fcntl
import functools
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Callable, NoReturn

from memcases.patching.import_hooks import after_import, is_users
from memcases.profiler.profiler import Profiler
from memcases.profiler.roles.scan import instances
from memcases.protocol.events import LAST_READING, Ending
from memcases.startup import exceptions

# How long the threads of a workload that was cut short may keep its process alive.
_GRACE_SECONDS = 3.0


class ExitHooks:
    """The hooks on every way in which this process can end.

    `report` is called after the last reading. `too_early` says why an exit now would be an error, if it would.

    A process `is_driven` if we run its script or its cells. Any other ends as Python ends it, for its parent to see.
    """

    def __init__(self, profiler: Profiler, report: Callable[[], None], *, is_driven: bool) -> None:
        self._profiler, self._report, self._exit = profiler, report, os._exit
        self._join_threads = threading._shutdown  # type: ignore[attr-defined]
        self._begin(is_driven)
        os.register_at_fork(after_in_child=functools.partial(self._begin, False))
        self._watch_threads()
        after_import("concurrent.futures._base", self._watch_futures)
        after_import("asyncio.base_events", self._watch_tasks)
        os._exit = sys.modules["posix"]._exit = self._exit_at_once  # type: ignore[attr-defined]
        if not is_driven:
            sys.exit = self._noting_status(sys.exit)
        # Python and multiprocessing both call this first when a program ends.
        threading._shutdown = self._shut_down  # type: ignore[attr-defined]
        signal.signal(LAST_READING, self._read_for_runner)

    def _begin(self, is_driven: bool) -> None:
        self.is_driven = is_driven
        self.too_early: str | None = None
        self._ending: Ending | None = None
        # The main module's frame at the last call of sys.exit by the user's code, and its status, if that is a failure.
        self._failing_exit: tuple[FrameType, object] | None = None
        # What ended each future or task whose result nobody has asked for: an ending, or the sentence of a warning.
        self._unread: dict[object, Ending | str] = {}

    def after_script(self, error: BaseException | None) -> None:
        """Do what Python does when a script ends: wait for its threads, then call its atexit functions."""
        if not self.is_driven:
            return
        if not exceptions.is_clean(error):
            self.finish(error)
            self._outlive_no_threads()
            return
        self._join_threads()
        # Before the atexit functions, which free what the script retained.
        self.finish(None)
        used_a_gpu = self._profiler.count_peaks_of(self._call_atexit_functions)
        with self._profiler.lock:
            # Python 3.8 waits for its thread pools only in an atexit function.
            late = self._unread_ending() if self._ending == Ending("completed") else None
            if ending := late or (used_a_gpu and self._ending):
                self._record(ending)

    def skip_teardown(self) -> None:
        """End a script's process here if it keeps nothing, since taking torch apart is a tenth of a short run.

        It ends as usual if it has threads to wait for, or an open file that nothing else may flush.
        """
        job, has_threads = self._profiler.job, sum(not each.daemon for each in threading.enumerate()) > 1
        if self.is_driven and job.is_trial and not (job.keeps_files or job.allow_uploads or has_threads):
            # After an error, these have yet to run.
            with contextlib.suppress(BaseException):
                atexit._run_exitfuncs()
            if not _writes_to_a_file(job.folder):
                ctypes.CDLL(None).fflush(None)
                self._leave()

    def after_enough_steps(self, enough: BaseException, may_raise: bool) -> None:
        if self.is_driven:
            if may_raise:
                raise enough
            self.stop(enough)
        # Its parent might take an exit for a failure, and its siblings have yet to meet what it holds of the GPUs.
        self.finish(enough)
        _flush_output()
        threading.Event().wait()

    def before_exec(self) -> None:
        self._finish_as(Ending("completed", because="exec"))

    def finish(self, error: BaseException | None) -> None:
        with self._profiler.lock:
            if self._ending:
                return
            ending = Ending("completed")
            if error and not exceptions.is_clean(error):
                ending = exceptions.decisive(self._profiler, error) or self._failure(error)
            self._record(ending if ending.outcome == "oom" else self._unread_ending() or ending)

    def stop(self, error: BaseException) -> NoReturn:
        """End the process from any thread, since the others may wait for this one for ever."""
        with self._profiler.lock:
            try:
                self.finish(error)
            finally:
                self._leave()

    def _record(self, ending: Ending) -> None:
        self._ending = ending
        self._profiler.finish(ending, self._report)

    def _finish_as(self, ending: Ending) -> None:
        with self._profiler.lock:
            if not self._ending:
                self._record(self._unread_ending() or ending)

    def _failure(self, error: BaseException) -> Ending:
        if not self.is_driven:
            if said := _failure_of_work(error, f"The process {os.getpid()}"):
                self._profiler.warn("failed-child", said)
        elif self._profiler.job.cells is None and not isinstance(error, SystemExit):
            exceptions.print_traceback(error)
        return exceptions.failure(self._profiler, error)

    def _shut_down(self) -> None:
        if not self.is_driven and (error := _uncaught()):
            self.finish(error)
        elif self._failing_exit and not self._ending and not _has_returned(self._failing_exit[0]):
            how = f"The process {os.getpid()} called sys.exit({self._failing_exit[1]!r:.200})"
            self._profiler.warn("failed-child", f"{how}, so the rest of its work wasn't measured.")
        self._failing_exit = None
        self._join_threads()
        if not self.is_driven:
            self.finish(None)

    def _noting_status(self, exit_with: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
        """Wrap sys.exit, since Python tells no hook of the SystemExit that ends a process."""

        @functools.wraps(exit_with)
        def note_and_exit(status: Any = None) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
                files = [frame.f_code.co_filename for frame in frames]
                # A console script, such as pip's, is no work of the user's.
                is_failure = status and any(file.endswith(".py") and is_users(file) for file in files)
                self._failing_exit = (frames[-1], status) if is_failure else None
                del frames
            exit_with(status)

        return note_and_exit

    def _read_for_runner(self, *signalled: object) -> None:
        # This may interrupt any of our own code, and must not fail the workload's.
        with contextlib.suppress(Exception):
            self._finish_as(Ending("completed", because="runner"))
            _flush_output()

    def _leave(self) -> NoReturn:
        _flush_output()
        self._exit(0 if self.is_driven else 1)

    def _outlive_no_threads(self) -> None:
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
            timer = threading.Timer(_GRACE_SECONDS, self._leave)
            timer.daemon = True
            timer.start()

    def _exit_at_once(self, status: int) -> NoReturn:
        try:
            error = SystemExit(status or self.too_early)
            error.__context__ = sys.exc_info()[1]
            self.finish(error)
        finally:
            self._exit(status)

    def _call_atexit_functions(self) -> None:
        try:
            atexit._run_exitfuncs()
        except BaseException as error:
            # Before Python 3.10, the last of their errors is raised, and none goes to sys.unraisablehook.
            self._lost(error)

    def _lost(self, error: BaseException | None) -> None:
        """Handle an error that Python has dropped. If it decides the run, it does so even after the last reading."""
        if error and (ending := exceptions.decisive(self._profiler, error)):
            with self._profiler.lock:
                if self._ending is None:
                    self.stop(error)
                if self._ending.outcome == "completed":
                    self._record(ending)

    def _watch_threads(self) -> None:
        # Each thread calls what this makes when it dies, whatever the workload has put in threading.excepthook.
        make_hook, unraisable = threading._make_invoke_excepthook, sys.unraisablehook  # type: ignore[attr-defined]

        def make_watching_hook() -> Callable[[threading.Thread], None]:
            return functools.partial(on_death, make_hook())

        def on_death(hook: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
            error = sys.exc_info()[1]
            self._lost(error)
            if error and (said := _failure_of_work(error, f"The thread {thread.name!r}")):
                self._profiler.warn("failed-thread", said)
            hook(thread)

        def on_unraisable(details: Any) -> None:
            self._lost(details.exc_value)
            unraisable(details)

        threading._make_invoke_excepthook = make_watching_hook  # type: ignore[attr-defined]
        sys.unraisablehook = on_unraisable

    def _watch_futures(self, module: ModuleType) -> None:
        """Keep each future's error until its result is read. If it never is, the program never caught the error."""
        set_exception = module.Future.set_exception

        def keep_exception(future: Any, exception: Any) -> None:
            future._memcases_key = self._keep_unread(exception, "A pool's task")
            set_exception(future, exception)

        def reading(read: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(read)
            def read_and_forget(future: Any, timeout: float | None = None) -> Any:
                try:
                    return read(future, timeout)
                finally:
                    self._unread.pop(getattr(future, "_memcases_key", None), None)
                    # The error's traceback holds this frame, and a cycle through it would keep tensors alive.
                    del future

            return read_and_forget

        module.Future.set_exception = keep_exception
        module.Future.result, module.Future.exception = reading(module.Future.result), reading(module.Future.exception)

    def _watch_tasks(self, module: ModuleType) -> None:
        """Keep the errors that asyncio reports to its loop: a callback's, and that of a task that nobody read."""
        handle = module.BaseEventLoop.call_exception_handler

        def keep_and_handle(loop: Any, context: dict[str, Any]) -> None:
            self._keep_unread(context.get("exception"), "An asyncio task")
            handle(loop, context)

        module.BaseEventLoop.call_exception_handler = keep_and_handle

    def _keep_unread(self, error: object, subject: str) -> object:
        key = object()
        if isinstance(error, BaseException) and (
            found := exceptions.decisive(self._profiler, error) or _failure_of_work(error, subject)
        ):
            self._unread[key] = found
        return key

    def _unread_ending(self) -> Ending | None:
        # Looking through every object costs host memory, so only a run in which a GPU refused something pays for it.
        if self._profiler.last_oom and "asyncio" in sys.modules:
            for task in instances(sys.modules["asyncio"].Future):
                if task._log_traceback:
                    self._keep_unread(task._exception, "An asyncio task")
        unread = list(self._unread.values())
        for said in unread:
            if isinstance(said, str):
                self._profiler.warn("failed-thread", said)
        return next((each for each in unread if isinstance(each, Ending) and each.outcome != "completed"), None)


def open_descriptors() -> set[int]:
    """Return the open descriptors but for the output's. One is the listing's own, and is closed by now."""
    return {*map(int, os.listdir("/proc/self/fd"))} - {1, 2}  # noqa: PTH208


def _writes_to_a_file(folder: str) -> bool:
    """Return whether a file is open for writing, other than the output and our own in `folder`."""
    for descriptor in open_descriptors() - {0}:
        with contextlib.suppress(OSError):
            is_ours = Path(f"/proc/self/fd/{descriptor}").resolve().parent == Path(folder).resolve()
            if not is_ours and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                return True
    return False


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]  # (a stream may be None)


def _has_returned(frame: FrameType) -> bool:
    """Return whether a finished frame ran to its end, rather than being left by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _uncaught() -> BaseException | None:
    """Return the exception that ended the main module, if any.

    Python leaves it in sys.last_value whatever sys.excepthook is. So do pytest and IPython with errors that they catch.
    """
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error.__traceback__.tb_frame.f_code.co_name if error and error.__traceback__ else None
    return error if outermost in ("<module>", "_run_module_as_main") else None


def _failure_of_work(error: BaseException, subject: str) -> str | None:
    """Return a warning if the error passed through the user's code or a model.

    Libraries' own threads fail harmlessly, so those give None.
    """
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    files = [file for file in files if file != "<string>"]
    if exceptions.is_clean(error) or not any(is_users(file) or "/torch/nn/" in file for file in files):
        return None
    has_status = isinstance(error, SystemExit) and isinstance(error.code, int)
    how = f"exited with status {error}" if has_status else f"died of {exceptions.sentence(error)}"
    return f"{subject} {how}, so the rest of its work wasn't measured."
