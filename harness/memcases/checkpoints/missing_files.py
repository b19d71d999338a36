"""Under `--no-weights`, let a module load its weights from a file that isn't there.

Nothing says what such a file holds until the program hands it to a module's `load_state_dict`. So `torch.load` and
safetensors' `load_file` return a `MissingCheckpoint`, which is good for that alone. Any other use stops the run.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from memcases.analysis.verdict import MISSING_DTYPE
from memcases.checkpoints.no_weights import leave_unwritten
from memcases.errors import Unmodelled
from memcases.patching import patches
from memcases.patching.import_hooks import after_import
from memcases.profiler import call_sites
from memcases.profiler.leaks.statements import parsed
from memcases.profiler.profiler import Profiler

_LFS_POINTER = b"version https://git-lfs"
_MOST_KEPT = 1 << 16
_MISSING_FILE_ERRORS = {"FileNotFoundError", "OSError", "IOError"}


class _File:
    """A missing file. `device` is the one that it is loaded to, or None if the file itself would say."""

    def __init__(self, profiler: Profiler, path: str, device: Any) -> None:
        self.profiler, self.path, self.device = profiler, path, device
        # The keys that lead to each entry that the program asked for, and to each that a module loaded.
        self.asked: set[tuple[str, ...]] = {()}
        self.loaded: set[tuple[str, ...]] = set()
        profiler.on_finish.append(self._check_use)

    def doubt(self, reason: str, name: str = "missing-checkpoint") -> None:
        self.profiler.warn(name, f"{self.path} isn't there, and {reason}")

    def _check_use(self) -> None:
        if unused := self.asked - {keys[:length] for keys in self.loaded for length in range(len(keys) + 1)}:
            what = f"its entry {min(unused)[-1]!r}" if min(unused) else "it"
            self.doubt(f"no module loaded {what}, so it may hold something other than weights. Provide the file.")


class MissingCheckpoint:
    """What a missing file, or an entry in it, loads as. It has every entry that is asked for by name."""

    def __init__(self, file: _File, keys: tuple[str, ...] = ()) -> None:
        self._file, self._keys = file, keys
        self._entries: dict[str, MissingCheckpoint] = {}
        self._tensors: list[Any] = []
        file.asked.add(keys)

    @property  # type: ignore[misc]  # (a real subclass of dict would look empty to C code)
    def __class__(self) -> type:
        return dict

    def __getitem__(self, key: Any) -> MissingCheckpoint:
        if not isinstance(key, str):
            self._stop()
        return self._entries.setdefault(key, MissingCheckpoint(self._file, (*self._keys, key)))

    def get(self, key: Any, default: Any = None) -> MissingCheckpoint:
        return self[key]

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self._file.path + "".join(f"[{key!r}]" for key in self._keys)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._stop()

    def _stop(self, *arguments: Any, **keywords: Any) -> NoReturn:
        message = (
            f"{call_sites.here()}: the program reads {self!r}, but the file isn't there. --no-weights stands in only "
            "for weights that go straight to a module's load_state_dict. Provide the file, or skip that code."
        )
        self._file.doubt("the program went on after failing to read it. Provide the file.")
        raise Unmodelled(message)

    # Without these, Python would answer for itself, or raise an error that doesn't name the file.
    __iter__ = __len__ = __setitem__ = __delitem__ = __reduce_ex__ = __call__ = __array__ = _stop
    __index__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _stop
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __or__ = __ror__ = _stop

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        given = (*arguments, *(keywords or {}).values())
        return next((cls._stop(each) for each in given if type(each) is cls), NotImplemented)

    def state_dict_for(self, module: Any, *, is_assigned: bool) -> dict[str, Any]:
        """Return the state dict that the module would have saved, on the device that the file is loaded to."""
        torch, file = sys.modules["torch"], self._file
        file.loaded.add(self._keys)
        file.profiler.assume("missing-checkpoint", f"{file.path} isn't there, and is taken to hold a model's weights.")
        if is_assigned:
            reason = "with assign=True its dtype would become the model's. The model kept its own. Provide the file."
            file.doubt(reason, MISSING_DTYPE)
        state, made = module.state_dict(), {}
        for name, tensor in state.items():
            if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
                # Tied weights are saved once.
                key = name if tensor.is_meta else (tensor.data_ptr() or name, tensor.shape)
                if key not in made:
                    made[key] = _stand_in(torch, tensor, file.device or torch.device("cpu"))
                state[name] = made[key]
        # They stay as long as the program keeps what it loaded.
        self._tensors = self._tensors or list(made.values())
        return state  # type: ignore[no-any-return]


def _stand_in(torch: Any, tensor: Any, device: Any) -> Any:
    """Return a tensor to load into `tensor`. A small one keeps its values, which may be indices or masks."""
    if tensor.numel() >= _MOST_KEPT:
        blank = torch.empty_like(tensor, device=device)
        leave_unwritten(blank)
        return blank
    is_known = not tensor.is_meta and not (tensor.is_cuda and tensor.is_floating_point())
    return tensor.to(device, copy=True) if is_known else torch.zeros_like(tensor, device=device)


def stand_in_for(profiler: Profiler, path: Any, location: Any) -> MissingCheckpoint | None:
    """Return what loading gives, if the file is missing. `location` is torch.load's `map_location`."""
    if not isinstance(path, (str, os.PathLike)) or not _is_missing(Path(path)) or _is_error_expected():
        return None
    torch = sys.modules["torch"]
    device = torch.device(location) if isinstance(location, (str, int, torch.device)) else None
    file = _File(profiler, os.fspath(path), device)
    if device is None and profiler.job.gpu != "none":
        file.doubt(
            "torch.load would put its tensors on the GPU if they were saved from one. None were counted there. "
            'Give it map_location="cpu", or provide the file.'
        )
    elif device is not None and device.type not in ("cpu", "meta"):
        file.doubt(
            f"all that it holds would be loaded to {device}. Only the model's own size was counted for it, from "
            "load_state_dict on. Load it to the CPU, or provide the file.",
            MISSING_DTYPE,
        )
    return MissingCheckpoint(file)


def _is_missing(path: Path) -> bool:
    """Return whether a file isn't there, is empty, or is a pointer of Git LFS."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as stream:
        return stream.read(len(_LFS_POINTER)) in (b"", _LFS_POINTER)


def _is_error_expected() -> bool:
    """Return whether the program handles a missing file, as one does that resumes only if it can.

    A handler of every error counts only in the function that loads: further out, it is there to report failures.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if call_sites.is_users(frame)]
    for depth, frame in enumerate(frames):
        for node in ast.walk(parsed(frame.f_code.co_filename)):
            if isinstance(node, ast.Try) and node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
                for handler in node.handlers:
                    names = {getattr(each, "id", "") for each in ast.walk(handler.type)} if handler.type else None
                    catches_all = names is None or "Exception" in names
                    if (catches_all and not depth) or _MISSING_FILE_ERRORS.intersection(names or ()):
                        return True
    return False


def load_missing_files(profiler: Profiler) -> None:
    """Install the hooks on torch.load, safetensors and Module.load_state_dict."""
    after_import("torch", functools.partial(_watch_torch, profiler))
    after_import("safetensors.torch", functools.partial(_watch_safetensors, profiler))


def _watch_torch(profiler: Profiler, torch: Any) -> None:
    load, load_into = torch.serialization.load, torch.nn.Module.load_state_dict

    @functools.wraps(load)
    def load_or_stand_in(f: Any, map_location: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return stand_in_for(profiler, f, map_location) or load(f, map_location, *arguments, **keywords)

    @functools.wraps(load_into)
    def load_state_dict(module: Any, state_dict: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(state_dict) is MissingCheckpoint:
            is_assigned = keywords.get("assign", any(arguments[1:]))
            state_dict = state_dict.state_dict_for(module, is_assigned=is_assigned)
        return load_into(module, state_dict, *arguments, **keywords)

    for owner in (torch, torch.serialization):
        patches.replace(owner, "load", load_or_stand_in)
    patches.replace(torch.nn.Module, "load_state_dict", load_state_dict)


def _watch_safetensors(profiler: Profiler, library: Any) -> None:
    load, load_into = library.load_file, library.load_model

    @functools.wraps(load)
    def load_file(filename: Any, device: Any = "cpu", **keywords: Any) -> Any:
        return stand_in_for(profiler, filename, device) or load(filename, device, **keywords)

    @functools.wraps(load_into)
    def load_model(model: Any, filename: Any, *arguments: Any, **keywords: Any) -> Any:
        if missing := stand_in_for(
            profiler, filename, arguments[1] if arguments[1:] else keywords.get("device", "cpu")
        ):
            return model.load_state_dict(missing)
        return load_into(model, filename, *arguments, **keywords)

    library.load_file, library.load_model = load_file, load_model
