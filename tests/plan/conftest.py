import huggingface_hub.constants  # noqa: F401  It reads the environment once, so it must see the real one.
import pytest


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    """An empty working folder, empty caches, no network and no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / ".hf"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / ".modelscope"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("USE_MODELSCOPE_HUB", raising=False)
