import pytest

from support.prompting import write_byte_level, write_sentencepiece


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return write_byte_level(tmp_path_factory.mktemp("byte level 词"))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def either(request):
    return request.getfixturevalue(request.param)
