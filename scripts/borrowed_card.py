"""Tests and times llmctl on a card whose machine has torch and transformers, and no network.

    python scripts/borrowed_card.py              Where there is a network: gathers what that machine lacks
    python scripts/borrowed_card.py --out DIR    There, with this folder copied over: runs the parts that are not done

Each call ends within ten minutes, and exits with 3 while parts remain. Only the standard library and pip are needed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "build" / "card-kit"  # The wheels that the machine with the card lacks.
WORK = ROOT / "build" / "card-work"  # What is installed there, and the logs of the parts that are done.
CALL_SECONDS = 560
PARTS_REMAIN = 3  # An exit status.
# What a machine set up for training seldom has. PINNED packages replace its own, and SMALL ones only fill gaps.
PINNED = ["bitsandbytes", "peft"]
SMALL = ["accelerate", "chardet", "hypothesis", "llguidance", "nvidia-ml-py", "platformdirs", "psutil", "python-dotenv"]
SMALL += ["ml-dtypes", "msgspec", "typer", "xxhash"]
SMALL += ["pytest", "pytest-timeout", "iniconfig", "pluggy", "sortedcontainers"]
_CAPTURE = "test_a_host_sync_is_said_at_load"  # A failed capture can spoil CUDA for the rest of its process.
_SLOW = "real_shapes or self_check or auto_and_doctor"


@dataclass(frozen=True)
class Part:
    """One command of the run, which gets a process and a log of its own."""

    seconds: int  # About how long it takes.
    arguments: list[str]  # For Python.
    variants: str = ""  # CARD_VARIANTS, which tests/gpu/conftest.py explains.


def parts(device: str) -> dict[str, Part]:
    """Returns the parts by name, the most useful first."""
    on_card = device != "cpu"
    shape = [] if on_card else ["--shape", "tiny", "--rounds", "1", "--tokens", "4"]

    def tests(chosen: str) -> list[str]:
        marks = "gpu" if on_card else "not gpu"
        return ["-m", "pytest", "-q", "-rfEP", "-p", "no:cacheprovider", "tests/gpu", "-m", marks, "-k", chosen]

    def benchmark(*contenders: str) -> list[str]:
        return ["benchmarks/gpu.py", "--device", device, "--only", *contenders, *shape]

    typical = "real_shapes and 3b or precisions or sixteen_bits or long_sequences"
    return {
        "doctor": Part(90, ["-m", "llmctl", "doctor"]),
        "tests": Part(240, tests(f"not ({_SLOW} or {_CAPTURE})")),
        "benchmark": Part(300, benchmark("plain", "fast")),
        "real-shapes": Part(360, tests(_SLOW)),
        "failed-capture": Part(40, tests(_CAPTURE)),
        "as-rtx-on-windows": Part(180, tests(typical), "fused,no-flash,capped"),
        "as-turing": Part(180, tests(typical), "fused,fp16,capped"),
        "benchmark-others": Part(420, benchmark("fast-fp16", "fast-unquantised", "transformers")),
    }


def gather(python: str, cuda: str) -> None:
    """Downloads the wheels for a version of Python into KIT, and cuts bitsandbytes down to one version of CUDA."""
    shutil.rmtree(KIT, ignore_errors=True)
    platforms = [f"--platform=manylinux_{glibc}_x86_64" for glibc in ("2_17", "2_24", "2_28", "2_31")]
    target = ["--only-binary=:all:", "--no-deps", "--python-version", python, *platforms]
    _pip("download", *target, "--constraint", ROOT / "constraints.txt", "--dest", KIT, *PINNED, *SMALL)
    (wheel,) = KIT.glob("bitsandbytes-*.whl")  # Nine tenths of it are for other CUDAs.
    with zipfile.ZipFile(wheel) as whole:
        files = {name: whole.read(name) for name in whole.namelist()}
    cuda_library = f"_cuda{cuda.replace('.', '')}.so"
    wanted = ("_cpu.so", cuda_library)
    if not any(name.endswith(cuda_library) for name in files):
        sys.exit(f"bitsandbytes has no library for CUDA {cuda}.")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as cut:
        for name in [name for name in files if not name.endswith(".so") or name.endswith(wanted)]:
            cut.writestr(name, files[name])
    size = sum(file.stat().st_size for file in KIT.iterdir())
    print(
        f"{size / 1e6:.0f} MB are in {KIT.relative_to(ROOT)}. Copy the project with them, and run this with --out DIR."
    )


def install() -> dict[str, str]:
    """Installs the kit and the present source beside the machine's own packages. Returns the environment to run in."""
    if not (wheels := sorted(KIT.glob("*.whl"))):
        sys.exit(f"{KIT} is missing: run this script where there is a network, and copy that folder too.")
    present = {str(each.name).lower().replace("-", "_") for each in metadata.distributions()} - set(PINNED)
    site = WORK / "site"
    if not site.exists():
        lacking = [wheel for wheel in wheels if wheel.name.split("-")[0].lower() not in present]
        _pip("install", "--no-index", "--no-deps", "--target", site, *lacking)
    shutil.rmtree(site / "llmctl", ignore_errors=True)
    for source, target in (("llmctl", "llmctl"), ("cli", "llmctl/cli"), ("serve", "llmctl/serve")):
        shutil.copytree(ROOT / source, site / target, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    paths = os.pathsep.join([str(site), str(ROOT / "benchmarks")])
    return os.environ | {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "HF_HUB_OFFLINE": "1"}


def run(out: Path, device: str, chosen: list[str]) -> int:
    """Runs the chosen parts, or else those not yet done, for as long as one call may last. Returns the exit status.

    A part's log is kept in the working folder too, which is how a later call knows that it is done.
    """
    deadline = time.monotonic() + CALL_SECONDS
    environment = install()
    done = WORK / f"results-{device.partition(':')[0]}"
    done.mkdir(exist_ok=True)
    wanted = chosen or [name for name in parts(device) if not _log(done, name)]
    left = {name: part for name, part in parts(device).items() if name in wanted}
    for name, part in list(left.items()):
        if part.seconds > deadline - time.monotonic():
            continue
        started = time.monotonic()
        with tempfile.TemporaryFile() as log:
            command = [sys.executable, *part.arguments]
            status = _call(command, environment | {"CARD_VARIANTS": part.variants}, log, deadline)
            if earlier := _log(done, name):
                earlier.unlink()
            log.seek(0)
            (done / f"{name}.{status}.txt").write_bytes(log.read())
        print(f"{name}: {status} in {time.monotonic() - started:.0f} s", flush=True)
        del left[name]
        shutil.copytree(done, out, dirs_exist_ok=True)
    print(f"The logs are in {out}.", f"Run this again for: {', '.join(left)}." if left else "No part is left.")
    if left:
        return PARTS_REMAIN
    return 0 if all(log.name.endswith(".passed.txt") for log in done.iterdir()) else 1


def _call(command: list[str], environment: dict[str, str], log: IO[bytes], deadline: float) -> str:
    """Runs a command until the deadline at most, and returns "passed", "failed" or "timed-out"."""
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        return "timed-out"
    finally:
        if process.poll() is None:  # With its children, which would hold the card's memory.
            os.killpg(process.pid, 9)
            process.wait()


def _log(folder: Path, name: str) -> Path | None:
    return next(folder.glob(f"{name}.*.txt"), None)


def _pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="run, and save the logs here")
    parser.add_argument("--parts", nargs="+", default=[], choices=parts("cpu"), help="run just these, done or not")
    parser.add_argument("--device", default="cuda:0", choices=["cuda:0", "cpu"], help="cpu rehearses it")
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--cuda", default="13.0", help="the version that its torch was built for")
    options = parser.parse_args()
    if options.out:
        sys.exit(run(options.out, options.device, options.parts))
    gather(options.python, options.cuda)


if __name__ == "__main__":
    main()
