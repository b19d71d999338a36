"""What a transformers checkpoint says of itself, read without its weights: its index, its tensors and their metadata.

A safetensors file begins with a header that lists its tensors. The hub serves that, or any tensor, as a range of it.
"""

from __future__ import annotations

import contextlib
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from memcases.checkpoints.sparse_checkpoint import StoredTensor

# The dtypes that a whole model can have, by their names in safetensors.
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# safetensors refuses a longer one.
_LONGEST_HEADER = 10**8
# The most elements in a tensor that counts as metadata: a vector of integers, such as an index, or anything else.
_MOST_INDICES, _MOST_OTHERS = 1 << 17, 16
_REQUESTS_AT_ONCE, _TIMEOUT_SECONDS = 8, 60


class PublishedCheckpoint:
    """The real checkpoint of a folder or a repository. `access` has the hub options of `from_pretrained`."""

    def __init__(self, name: Any, variant: str | None, access: dict[str, Any]) -> None:
        self._name, self._access = str(name), access
        suffix = f".{variant}" if variant else ""
        self._single_file = f"model{suffix}.safetensors"
        self.index = self._file(f"model.safetensors.index{suffix}.json")
        self._index: dict[str, Any] = json.loads(Path(self.index).read_bytes()) if self.index else {}

    def names(self) -> set[str]:
        """Return the names of its tensors, or none if they can't be read."""
        return set(self._index["weight_map"] if self._index else self._header(self._single_file))

    def dtype(self) -> str | None:
        """Return the dtype that transformers would infer, as `_get_dtype` does, or None if it can't be read."""
        if stated := (self._index.get("metadata") or {}).get("dtype"):
            return str(stated)
        header = self._header(self._files()[0])
        return next((_FLOATS[dtype] for name in sorted(header) if (dtype := header[name]["dtype"]) in _FLOATS), None)

    def tensors(self) -> dict[str, StoredTensor]:
        """Return all its tensors, with the real values of those that are metadata, or none if any can't be read."""
        found: dict[str, StoredTensor] = {}
        for file in self._files():
            if not (header := self._header(file)):
                return {}
            try:
                data = self._metadata(file, header)
            except OSError:
                return {}
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                found[name] = StoredTensor(entry["dtype"], entry["shape"], end - start, data.get(name, b""))
        return found

    def _files(self) -> list[str]:
        return sorted(set(self._index["weight_map"].values())) if self._index else [self._single_file]

    def _file(self, name: str, **options: Any) -> str | None:
        from transformers.utils import cached_file

        with contextlib.suppress(OSError, ValueError):
            found: str | None = cached_file(self._name, name, **{**self._access, **options})
            return found
        return None

    def _header(self, file: str) -> dict[str, Any]:
        """Return each tensor's entry, with offsets from the file's start. A file such as an LFS pointer has none."""
        with contextlib.suppress(OSError, ValueError):
            if 0 < (size := struct.unpack("<Q", self._read(file, 0, 8))[0]) <= _LONGEST_HEADER:
                return {
                    name: {**entry, "data_offsets": [8 + size + offset for offset in entry["data_offsets"]]}
                    for name, entry in json.loads(self._read(file, 8, 8 + size)).items()
                    if name != "__metadata__"
                }
        return {}

    def _metadata(self, file: str, header: dict[str, Any]) -> dict[str, bytes]:
        """Return the bytes of a file's metadata tensors. Neighbors are read together."""
        runs: list[list[tuple[int, int, str]]] = []
        for (start, end), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
            if start < end and _is_metadata(header[name]):
                if not runs or runs[-1][-1][1] != start:
                    runs.append([])
                runs[-1].append((start, end, name))

        def read(run: list[tuple[int, int, str]]) -> dict[str, bytes]:
            first = run[0][0]
            data = self._read(file, first, run[-1][1])
            return {name: data[start - first : end - first] for start, end, name in run}

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return {name: data for part in pool.map(read, runs) for name, data in part.items()}

    def _read(self, file: str, start: int, end: int) -> bytes:
        """Return a range of a file, from the disk or else from the hub. Raise OSError if it can't be had."""
        data = b""
        if path := self._file(file, local_files_only=True):
            with Path(path).open("rb") as stream:
                stream.seek(start)
                data = stream.read(end - start)
        elif not (Path(self._name).is_dir() or self._access.get("local_files_only")):
            # What a failed request raises depends on the hub's version.
            with contextlib.suppress(Exception):
                data = self._request(file, start, end)
        if len(data) != end - start:
            raise OSError(f"{file} of {self._name} can't be read.")
        return data

    def _request(self, file: str, start: int, end: int) -> bytes:
        from huggingface_hub import hf_hub_url, utils

        access = self._access
        url = hf_hub_url(self._name, file, subfolder=access.get("subfolder"), revision=access.get("revision"))
        headers = utils.build_hf_headers(token=access.get("token", access.get("use_auth_token")))
        headers["Range"] = f"bytes={start}-{end - 1}"
        response = utils.get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        # A server may ignore the range.
        return bytes(response.content if response.status_code == 206 else response.content[start:end])


def _is_metadata(entry: dict[str, Any]) -> bool:
    """Return whether loading may look at a tensor's values: a shape, an index of groups, a setting or a scale."""
    is_index = len(entry["shape"]) == 1 and entry["dtype"].startswith(("I", "U"))
    return bool(math.prod(entry["shape"]) <= (_MOST_INDICES if is_index else _MOST_OTHERS))
