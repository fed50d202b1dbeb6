import pytest

from support.vision import picture


@pytest.fixture(scope="session")
def lora(seeing):
    return seeing("qwen3.5")[1]


@pytest.fixture
def folder(tmp_path):
    """With two pictures of one size."""
    (tmp_path / "data" / "图 片").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.png"], 1):
        picture(seed).save(tmp_path / "data" / "图 片" / name)
    return tmp_path
