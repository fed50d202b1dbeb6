import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working folder, with nothing in the folders above it."""
    folder = tmp_path / "home" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder
