"""Python's end of ask.h, through which the C libraries here put their questions."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_long, c_ulong
from typing import Any, Callable

_Answer = ctypes.CFUNCTYPE(c_long, c_char_p, c_ulong, c_ulong, c_ulong, c_ulong)


def answer_with(library: Any, answer: Callable[..., int]) -> None:
    """Have `answer` called with each question's name, as bytes, and its four numbers. It must not raise."""
    callback = _Answer(answer)
    # The library may ask for as long as Python runs.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    set_pointer(library, "answer", ctypes.cast(callback, ctypes.c_void_p).value)


def set_pointer(library: Any, name: str, address: int | None) -> None:
    ctypes.c_void_p.in_dll(library, f"memcases_{name}").value = address


def store(kind: Any, address: int, *values: int) -> None:
    """Write C numbers of one type, one after another."""
    (kind * len(values)).from_address(address)[:] = values
