"""Let old wheels load on glibc 2.41 and later, which refuses a library that asks for an executable stack.

torch 1.11 asks for one by accident: an assembly file of oneDNN's lacks the note that says it needs none
(conda-forge/pytorch-cpu-feedstock 355). So the flag is cleared, as `execstack -c` does, rather than honoured.
"""

from __future__ import annotations

import platform
import shutil
import struct
from pathlib import Path

from packaging.version import Version

from memcases.environments.elf import MAGIC, libraries_in

_FIRST_TO_REFUSE = Version("2.41")
# These layouts are from elf(5), for 64-bit little-endian files, as on x86-64 and aarch64.
_HEADER = struct.Struct("<6s26xQ14xHH")  # e_ident's start, e_phoff, e_phentsize and e_phnum
_SEGMENT = struct.Struct("<II")  # p_type and p_flags
_PT_GNU_STACK, _PF_X = 0x6474E551, 1


def clear_execstack(environment: Path) -> None:
    """Clear the executable-stack flag of the environment's libraries, if this machine's glibc would refuse them."""
    name, version = platform.libc_ver()
    if name != "glibc" or Version(version) < _FIRST_TO_REFUSE:
        return
    for library in libraries_in(environment):
        if segment := _find_execstack(library):
            _clear_flag(library, *segment)


def _find_execstack(library: Path) -> tuple[int, int] | None:
    """Return the offset and flags of the segment that asks for an executable stack, or None if there is none."""
    with library.open("rb") as stream:
        try:
            magic, start, size, count = _HEADER.unpack(stream.read(_HEADER.size))
            for offset in (start + index * size for index in range(count if magic == MAGIC else 0)):
                stream.seek(offset)
                kind, flags = _SEGMENT.unpack(stream.read(_SEGMENT.size))
                if kind == _PT_GNU_STACK and flags & _PF_X:
                    return offset, flags
        except struct.error:
            pass
    return None


def _clear_flag(library: Path, offset: int, flags: int) -> None:
    # Edit a copy, because the file is a link into uv's cache, which the user's other environments share.
    copy = Path(shutil.copy(library, library.with_name(".mending")))
    with copy.open("r+b") as stream:
        stream.seek(offset)
        stream.write(_SEGMENT.pack(_PT_GNU_STACK, flags & ~_PF_X))
    copy.replace(library)
