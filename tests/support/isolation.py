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
        yield


@pytest.fixture(autouse=True)
def no_cached_answers(private_settings):
    """No test is given the answers that compare computed in an earlier one."""
    from llmctl.evaluate import answer_cache

    answer_cache.forget_all()
