import pytest

from support.actor import running_actor
from support.browser import Visitor, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="session")
def shared_stage(tmp_path_factory):
    with running_actor(tmp_path_factory.mktemp("stage"), images=True) as running:
        yield running


@pytest.fixture
def stage(shared_stage):
    """A server with the adapters `mine` and `other`. See support.actor."""
    shared_stage.hold()
    return shared_stage


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new browser profile. The test fails if a script in any of its tabs does."""
    visitors = []

    def open_page(server, **options):
        visitors.append(Visitor(browser, server.url, **options))
        return visitors[-1]

    yield open_page
    for visitor in visitors:
        visitor.context.close()
    assert not [error for visitor in visitors for error in visitor.all_errors()]


@pytest.fixture
def user(visit, stage):
    return visit(stage).ready()


@pytest.fixture
def picture_file(tmp_path):
    """A PNG that is 8 pixels wide."""
    from PIL import Image

    Image.new("RGB", (8, 6), "teal").save(tmp_path / "teal.png")
    return tmp_path / "teal.png"
