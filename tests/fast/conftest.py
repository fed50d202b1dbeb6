from functools import cache

import pytest


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the base of one of `support.families.FAMILIES`, and a LoRA on all its linear layers."""
    from support.families import make_family
    from support.tiny import make_adapter

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        base = make_family(folder / "base", name)
        return base, make_adapter(folder / "lora", base)

    return make
