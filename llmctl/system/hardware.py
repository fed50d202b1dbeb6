"""What this machine has, learnt without importing torch."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from llmctl.system.cores import count_cores, count_performance_cores, read_setting
from llmctl.system.libraries import torch_version

CGROUP_ROOT = Path("/sys/fs/cgroup")
BF16_CAPABILITY = (8, 0)
_OWN_CGROUPS = Path("/proc/self/cgroup")
_LOW_PRIORITY = 10  # As `nice` gives.
_CPU_INFO = Path("/proc/cpuinfo")
# Each operation waits for its slowest thread, so efficiency cores are left out. But fewer performance cores than this
# cannot keep the memory busy, and then the many efficiency cores of a thin laptop have most of its arithmetic.
ENOUGH_PERFORMANCE_CORES = 4
# The limit where efficiency cores are used. It leaves out the slowest kind, which Intel adds from the eleventh core on.
MOST_MIXED_THREADS = 8


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA card, as its driver describes it. Memory is in bytes."""

    index: int  # As torch numbers it.
    name: str
    total_memory: int
    free_memory: int
    capability: tuple[int, int]
    driver: str | None = None
    driver_cuda: tuple[int, int] | None = None  # The newest CUDA that the driver knows.

    @property
    def has_bf16(self) -> bool:
        return self.capability >= BF16_CAPABILITY


def cpu_threads() -> int:
    """Returns how many threads to compute on: one for each performance core that affinity and a quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *_cpu_quotas()]
    allowed_cpus = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
    if allowed_cpus:
        limits.append(count_cores(allowed_cpus))
    performance_cores = count_performance_cores(allowed_cpus or [])
    if performance_cores is not None:
        limits.append(performance_cores if performance_cores >= ENOUGH_PERFORMANCE_CORES else MOST_MIXED_THREADS)
    return max(1, min(limits))


def lower_priority() -> None:
    """Makes this process give way to others for the CPU. It cannot be undone."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process()
        if sys.platform == "win32":
            process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        else:
            # On Linux each thread has its own priority, which new threads inherit.
            ids = [thread.id for thread in process.threads()] if sys.platform == "linux" else [process.pid]
            for each in ids:
                os.setpriority(os.PRIO_PROCESS, each, max(process.nice(), _LOW_PRIORITY))


def _cpu_quotas() -> Iterator[int]:
    """Yields the number of whole cores that each cgroup's quota pays for."""
    for folder in _cgroups("cpu"):
        version_1 = [read_setting(folder / "cpu.cfs_quota_us"), read_setting(folder / "cpu.cfs_period_us")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def cpu_name() -> str:
    if model_name := re.search(r"^model name\s*: (.+)", read_setting(_CPU_INFO), re.M):
        return model_name[1]
    return platform.processor() or platform.machine()


def total_memory() -> int:
    """Returns the bytes of system memory, or a container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """Returns the bytes of system memory that this process could still take."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def trim_heap() -> None:
    """Asks glibc to return the freed memory that lies between live blocks, which it otherwise keeps."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each cgroup's limit, and its use apart from file pages, which the kernel can drop."""
    for folder in _cgroups("memory"):
        limit = read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")
        if not limit.isdigit():
            continue
        used = read_setting(folder / "memory.current") or read_setting(folder / "memory.usage_in_bytes") or 0
        statistics = read_setting(folder / "memory.stat")
        file_bytes = dict(re.findall(r"^(?:total_)?((?:in)?active_file) (\d+)", statistics, re.M))
        yield int(limit), int(used) - sum(map(int, file_bytes.values()))


def _cgroups(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of those above it, in either version of the hierarchy."""
    folders = [CGROUP_ROOT, CGROUP_ROOT / controller]
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.+)", read_setting(_OWN_CGROUPS), re.M):
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            folders += [root / part for part in (Path(path), *Path(path).parents)]
    return folders


def gpus() -> list[Gpu]:
    """Returns the NVIDIA cards that CUDA_VISIBLE_DEVICES leaves visible."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        visible = _visible([pynvml.nvmlDeviceGetUUID(handle) for handle in handles])
        cards = [_describe_card(index, handles[position]) for index, position in enumerate(visible)]
        # CUDA's own order puts the fastest card first. Make torch number the cards as NVML and nvidia-smi do.
        if len(handles) > 1:
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return cards
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _describe_card(index: int, handle: Any) -> Gpu:
    import pynvml

    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total = memory.total
        free = memory.free
    except pynvml.NVMLError:  # Cards that share the system's memory report none.
        total = total_memory()
        free = available_memory()
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 12060 stands for 12.6.
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        total_memory=total,
        free_memory=free,
        capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        driver_cuda=(cuda // 1000, cuda % 1000 // 10),
    )


def _visible(uuids: list[str]) -> list[int]:
    """Returns the positions in `uuids` of the cards that CUDA_VISIBLE_DEVICES names, in its order.

    Its entries are numbers or the starts of UUIDs. As in CUDA, the first bad one ends the list.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(range(len(uuids)))
    positions = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-"):  # A slice of a card; CUDA shows just one.
            return [0]
        matches = [position for position, uuid in enumerate(uuids) if entry == str(position) or uuid.startswith(entry)]
        if not entry or not matches:
            break
        positions.append(matches[0])
    return positions


@cache
def torch_build() -> str:
    """Returns the GPUs that the installed torch was built for: "cuda", "hip" (AMD), or "cpu" for none."""
    version = torch_version()
    return next((kind for kind in ("cuda", "hip") if version.get(kind)), "cpu")


def driver_spills() -> bool:
    """Returns whether a full card goes on in system memory, many times slower, as under Windows and WSL."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def has_mps() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


@cache
def cpu_has_bf16() -> bool:
    """Returns whether the CPU multiplies bf16 in hardware. Elsewhere torch is quicker in fp32."""
    return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", read_setting(_CPU_INFO)))
