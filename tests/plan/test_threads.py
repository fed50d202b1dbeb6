"""The default number of threads, on stand-ins for what each system says of a hybrid CPU."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest

from llmctl.system import cores, hardware


def intel(performance, efficiency):
    """Returns the core of each logical CPU, and whether that is a performance core. Those have two CPUs each."""
    fast = [(core, True) for core in range(performance) for _ in range(2)]
    return fast + [(performance + core, False) for core in range(efficiency)]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(system, core_count, affinity=None):
        process = type("Process", (), {"cpu_affinity": lambda self: list(affinity)} if affinity else {})
        monkeypatch.setattr(hardware, "psutil", SimpleNamespace(Process=process, cpu_count=lambda logical: core_count))
        monkeypatch.setattr(cores, "sys", SimpleNamespace(platform=system, byteorder=sys.byteorder))

    monkeypatch.setattr(cores, "DEVICES", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    return pretend


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n", encoding="utf-8")


def describe_as_linux(cpus, folder, monkeypatch):
    for number, cpu in enumerate(cpus):
        siblings = ",".join(str(other) for other in range(len(cpus)) if cpus[other] == cpu)
        write(folder / f"system/cpu/cpu{number}/topology/thread_siblings_list", siblings)
    fast_count = sum(is_fast for _, is_fast in cpus)
    if fast_count < len(cpus):
        write(folder / "cpu_core/cpus", f"0,1-{fast_count - 1}")


def describe_as_windows(cpus, folder, monkeypatch):
    # Size, Type, Id, Group, LogicalProcessorIndex, CoreIndex, LastLevelCacheIndex, NumaNodeIndex, EfficiencyClass, …
    records = b"".join(
        struct.pack("<IIIHBBBBBBIQ", 32, 0, 256 + number, 0, number, core, 0, 0, is_fast, 0, 0, 0)
        for number, (core, is_fast) in enumerate(cpus)
    )

    def query(buffer, length, needed, process, flags):
        needed.contents.value = len(records)
        if length >= len(records):
            buffer.raw = records
        return length >= len(records)

    windll = SimpleNamespace(kernel32=SimpleNamespace(GetSystemCpuSetInformation=query))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    monkeypatch.setenv("PROCESSOR_IDENTIFIER", "Intel64 Family 6 Model 183 Stepping 1, GenuineIntel")


@pytest.mark.parametrize(("system", "describe"), [("linux", describe_as_linux), ("win32", describe_as_windows)])
@pytest.mark.parametrize(
    ("performance", "efficiency", "affinity", "quota", "threads"),
    [
        (8, 16, None, None, 8),  # i9-13900K
        (6, 8, None, None, 6),  # i7-12700H
        (2, 8, None, None, 8),  # i5-1235U
        (2, 4, None, None, 6),  # i3-1215U
        (12, 0, None, None, 12),
        (8, 16, range(10), None, 5),
        (8, 16, range(16, 20), None, 4),  # Only efficiency cores are allowed.
        (8, 16, None, 3, 3),
    ],
)
def test_intel(machine, tmp_path, monkeypatch, system, describe, performance, efficiency, affinity, quota, threads):
    cpus = intel(performance, efficiency)
    machine(system, performance + efficiency, affinity or range(len(cpus)))
    describe(cpus, tmp_path, monkeypatch)
    if quota:
        write(tmp_path / "cpu.max", f"{quota * 100000} 100000")
    assert hardware.cpu_threads() == threads


def test_the_compact_cores_of_amd_all_count(machine, tmp_path, monkeypatch):
    machine("win32", 12, range(16))
    describe_as_windows(intel(4, 8), tmp_path, monkeypatch)
    monkeypatch.setenv("PROCESSOR_IDENTIFIER", "AMD64 Family 26 Model 36 Stepping 0, AuthenticAMD")
    assert hardware.cpu_threads() == 12


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({"Performance": 4, "Efficiency": 6}, 4),
        ({"Performance": 12, "Efficiency": 4}, 12),
        ({"Super": 6, "Performance": 12}, 18),
        ({}, 10),  # An Intel Mac may not know of levels.
    ],
)
def test_apple(machine, monkeypatch, levels, threads):
    values = {b"hw.nperflevels": struct.pack("i", len(levels))} if levels else {}
    for level, (name, count) in enumerate(levels.items()):
        values[b"hw.perflevel%d.name" % level] = name.encode() + b"\0"
        values[b"hw.perflevel%d.physicalcpu" % level] = struct.pack("i", count)

    def sysctlbyname(name, buffer, size, *_):
        if name not in values:
            return -1
        buffer.raw = values[name]
        size.contents.value = len(values[name])
        return 0

    machine("darwin", sum(levels.values()) or 10)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert hardware.cpu_threads() == threads
