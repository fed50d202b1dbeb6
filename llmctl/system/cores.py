"""Tells the performance cores of Apple's and Intel's hybrid CPUs from their efficiency cores."""

import ctypes
import os
import struct
import sys
from collections.abc import Collection
from pathlib import Path

DEVICES = Path("/sys/devices")
# The start of Windows' SYSTEM_CPU_SET_INFORMATION: the record's size, and then a logical CPU's processor group, its
# number in that group, its core's number and its efficiency class.
_CPU_SET = struct.Struct("<I8xHBB2xB")


def count_performance_cores(allowed_cpus: Collection[int]) -> int | None:
    """Returns how many performance cores the logical `allowed_cpus` are on, or None if the CPU is not hybrid.

    macOS has no affinity, so there all cores count.
    """
    if sys.platform == "darwin":
        return _count_on_macos()
    if sys.platform == "win32":
        return _count_on_windows(allowed_cpus)
    return _count_on_linux(allowed_cpus)


def count_cores(cpus: Collection[int]) -> int:
    """Returns how many physical cores some logical CPUs are on. Only Linux says which of them share a core."""
    return len({read_setting(DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def read_setting(path: Path) -> str:
    """Returns the text of one of the files through which Linux describes the machine, or "" if there is none."""
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""


def _count_on_linux(allowed_cpus: Collection[int]) -> int | None:
    listed = read_setting(DEVICES / "cpu_core/cpus")  # Such as "0-7,16". Only Intel's hybrid CPUs have this file.
    if not listed:
        return None
    performance_cpus: set[int] = set()
    for span in listed.split(","):
        first, _, last = span.partition("-")
        performance_cpus.update(range(int(first), int(last or first) + 1))
    return count_cores(performance_cpus.intersection(allowed_cpus))


def _count_on_macos() -> int | None:
    """Counts the cores of every level but "Efficiency": some chips have "Super" cores above their performance cores."""
    level_count = _sysctl_number("hw.nperflevels")
    levels = [f"hw.perflevel{level}" for level in range(level_count)]
    fast_levels = [level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency")]
    if fast_levels == levels:
        return None
    return sum(_sysctl_number(f"{level}.physicalcpu") for level in fast_levels)


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """Returns the bytes of one of the values that macOS keeps about the machine. An unknown name gives none."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    status = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return value.raw[: size.value] if status == 0 else b""


def _count_on_windows(allowed_cpus: Collection[int]) -> int | None:
    if "GenuineIntel" not in os.environ.get("PROCESSOR_IDENTIFIER", ""):
        return None  # AMD's compact cores have a lower class too, though they are nearly as quick as its others.
    records = _cpu_sets()
    cpus = []
    offset = 0
    while offset < len(records):
        size, group, cpu, core, efficiency_class = _CPU_SET.unpack_from(records, offset)
        cpus.append((cpu, (group, core), efficiency_class))
        offset += size
    classes = {efficiency_class for _, _, efficiency_class in cpus}
    if len(classes) < 2:
        return None
    # The highest class is the quickest, whatever its name suggests.
    return len({core for cpu, core, core_class in cpus if core_class == max(classes) and cpu in allowed_cpus})


def _cpu_sets() -> bytes:
    """Returns Windows' record of each logical CPU, end to end."""
    query = ctypes.windll.kernel32.GetSystemCpuSetInformation  # type: ignore[attr-defined]
    size = ctypes.c_ulong(0)
    query(None, 0, ctypes.pointer(size), None, 0)  # This call fails, and says how large the buffer must be.
    records = ctypes.create_string_buffer(size.value)
    return records.raw if query(records, size.value, ctypes.pointer(size), None, 0) else b""
