"""For a conftest to import."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    """No test sees the developer's settings or fills their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("LLMCTL_", "INFER_"))]:
            patch.delenv(name)
        patch.setenv("LLMCTL_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Many tests hold one compare to another, which must not be given the first one's answers.
        patch.setenv("LLMCTL_ANSWER_CACHE_MB", "0")
        yield


@pytest.fixture
def cached_answers(monkeypatch):
    """compare caches its answers, as it does by default. The cache starts empty."""
    from llmctl.evaluate import answer_cache

    monkeypatch.delenv(answer_cache.SIZE_VARIABLE)
    yield
    answer_cache.forget_all()
