"""What this machine has, learnt without importing torch."""

import ctypes
import math
import os
import platform
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from llmctl.system.libraries import torch_version

CGROUP_ROOT = Path("/sys/fs/cgroup")
BF16_CAPABILITY = (8, 0)
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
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
    """Threads worth running: one for each physical core that affinity and a container's quota allow."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):
        cpus = psutil.Process().cpu_affinity() or []
        cores = {_text(Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list")) or n for n in cpus}
        counts.append(len(cores) or counts[0])
    for folder in _cgroups("cpu"):
        v1 = [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
        quota, period = _text(folder / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():
            counts.append(math.floor(int(quota) / int(period)))
    return max(1, min(counts))


def cpu_name() -> str:
    named = re.search(r"^model name\s*: (.+)", _text(Path("/proc/cpuinfo")), re.M)
    return named[1] if named else platform.processor() or platform.machine()


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def trim_heap() -> None:
    """glibc keeps freed memory that lies between live blocks, unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _memory_limits() -> list[tuple[int, int]]:
    """Each cgroup's limit, and its use apart from file pages, which the kernel can drop."""
    found = []
    for folder in _cgroups("memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes") or 0
            pages = dict(re.findall(r"^(?:total_)?((?:in)?active_file) (\d+)", _text(folder / "memory.stat"), re.M))
            found.append((int(limit), int(used) - sum(map(int, pages.values()))))
    return found


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    folders = [CGROUP_ROOT, CGROUP_ROOT / controller]
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.+)", _text(_OWN_CGROUPS), re.M):
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            folders += [root / part for part in (Path(path), *Path(path).parents)]
    return folders


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""


def gpus() -> list[Gpu]:
    """The NVIDIA cards that CUDA_VISIBLE_DEVICES leaves visible."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        found, driver = [], (pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
        for index, position in enumerate(_visible([pynvml.nvmlDeviceGetUUID(handle) for handle in handles])):
            handle = handles[position]
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                total, free = memory.total, memory.free
            except pynvml.NVMLError:  # Cards that share the system's memory report none.
                total, free = total_memory(), available_memory()
            capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
            found.append(Gpu(index, pynvml.nvmlDeviceGetName(handle), total, free, capability, *driver))
        # CUDA's own order puts the fastest card first. Make torch number the cards as NVML and nvidia-smi do.
        if len(handles) > 1:
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return found
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _visible(uuids: list[str]) -> list[int]:
    """Entries are numbers or the starts of UUIDs; as in CUDA, the first bad one ends the list."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(range(len(uuids)))
    positions = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-"):  # A slice of a card; CUDA shows just one.
            return [0]
        matches = [n for n, uuid in enumerate(uuids) if entry == str(n) or (entry and uuid.startswith(entry))]
        if not matches:
            break
        positions.append(matches[0])
    return positions


@cache
def torch_build() -> str:
    """The GPUs that the installed torch was built for: "cuda", "hip" (AMD), or "cpu" for none."""
    version = torch_version()
    return next((kind for kind in ("cuda", "hip") if version.get(kind)), "cpu")


def driver_spills() -> bool:
    """Whether NVIDIA's driver goes on in system memory when a card is full, many times slower: Windows' and WSL's."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def has_mps() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


@cache
def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bf16 in hardware. Elsewhere torch is quicker in fp32."""
    return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", _text(Path("/proc/cpuinfo"))))
