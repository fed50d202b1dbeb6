import pytest

from llmctl import hardware


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (hardware.torch_build() == "cuda" and hardware.gpus()):
        pytest.skip("needs an NVIDIA card and a CUDA build of torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs on the CPU with a stand-in for graphs, and on a card with real ones."""
    return request.param
