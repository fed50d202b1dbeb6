"""Building llmctl as its users do."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
DEPENDENCIES = str(Path(pytest.__file__).parent.parent)  # The folder that they are installed in.


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def fresh_clone(folder):
    """Copies the checkout to `folder`, without anything that was built in it."""
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "*.pyd", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=left_out)
