import shutil
from contextlib import contextmanager

import pytest

from support.server import PARROT, running_server


@pytest.fixture(scope="session")
def other_adapter(tiny_base, tmp_path_factory):
    from support.tiny import make_adapter

    return make_adapter(tmp_path_factory.mktemp("other") / "other", tiny_base, seed=5)


@pytest.fixture(scope="session")
def parrot(tiny_base, tmp_path_factory):
    """One model that says what it is told to, behind a key. See support.parrot."""
    folder = tmp_path_factory.mktemp("parrot")
    options = (
        "--template",
        "chatml",
        "--max-seq",
        50_000,
        "--max-batch",
        2,
        "--max-queue",
        1,
        "--allow-host",
        "box.lan",
    )
    model = shutil.copytree(tiny_base, folder / "tiny")
    with running_server("-m", model, *options, program=PARROT, cwd=folder, key="sesame") as server:
        server.folder = folder
        yield server


@pytest.fixture
def holding():
    """While it lasts, a parrot that runs in `folder` pauses at each ~."""

    @contextmanager
    def hold(folder):
        (folder / "hold").touch()
        try:
            yield
        finally:
            (folder / "hold").unlink()

    return hold
