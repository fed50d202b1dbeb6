"""Installs the real trainers, each in an environment of its own, and has them train the configs in project/.

    python tests/trainers/train.py FOLDER [RUN...]

FOLDER gets envs/ and runs/. What is already there is kept, so delete a run's output to train it again.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support.trainers import RUNS, SCRIPTED_RUNS  # noqa: E402

# Installed without their own requirements, in place of which environments/ lists those that training needs.
BARE = {"llamafactory": "llamafactory==0.9.5", "axolotl": "axolotl==0.19.0"}
TORCH = "torch==2.13.0"
NO_TELEMETRY = {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def install(trainer, folder):
    if (folder / "installed").exists():
        return
    print(f"Installing {trainer} into {folder}", flush=True)
    venv.create(folder, with_pip=True)
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", TORCH]
    subprocess.run([*pip, "--requirement", HERE / "environments" / f"{trainer}.txt"], check=True)
    if trainer in BARE:
        subprocess.run([*pip, "--no-deps", BARE[trainer]], check=True)
    # torchaudio's libraries fail to load beside a CPU build of torch. It imports without them, and text needs no more.
    for library in folder.glob("lib/*/site-packages/torchaudio/lib/*.so"):
        library.unlink()
    (folder / "installed").touch()


def train(run, environment, project):
    output, rows, log = (project / "outputs" / run.name, *(project / kind / run.name for kind in ("encoded", "logs")))
    if output.exists() and rows.with_suffix(".jsonl").exists():
        return
    print(f"Training {run.name}", flush=True)
    shutil.rmtree(output, ignore_errors=True)
    rows.write_bytes(b"")
    variables = {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(HERE.resolve() / "recorder"),
        "ENCODED_ROWS": str(rows),
        "CUDA_VISIBLE_DEVICES": "",
    }
    with log.open("wb") as file:
        variables = os.environ | NO_TELEMETRY | variables
        if subprocess.run(run.command, cwd=project, env=variables, stdout=file, stderr=file).returncode:
            sys.exit(f"{run.name} failed: see {log}")
    rows.replace(rows.with_suffix(".jsonl"))


def main(folder, *names):
    folder = Path(folder).resolve()
    project = shutil.copytree(HERE / "project", folder / "runs", dirs_exist_ok=True)
    for kind in ("encoded", "logs"):
        (project / kind).mkdir(exist_ok=True)
    for run in (*RUNS, *SCRIPTED_RUNS):
        if run.name in names or not names:
            install(run.trainer, folder / "envs" / run.trainer)
            train(run, folder / "envs" / run.trainer, project)


if __name__ == "__main__":
    main(*sys.argv[1:])
