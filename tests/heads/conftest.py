import pytest

from support.heads import LABELS, Reference, make_head


@pytest.fixture(scope="session")
def classifier(tiny_base, tmp_path_factory):
    """A LoRA on the tiny base with three named labels. Shared: do not change it."""
    return make_head(tmp_path_factory.mktemp("heads") / "tickets", tiny_base, facts={"labels": LABELS})


@pytest.fixture(scope="session")
def classifier_reference(tiny_base, classifier):
    return Reference(tiny_base, classifier)


@pytest.fixture(scope="session")
def reward(tiny_base, tmp_path_factory):
    """A reward model with the model card that TRL's RewardTrainer writes. Shared: do not change it."""
    folder = make_head(tmp_path_factory.mktemp("heads") / "judge", tiny_base, 1)
    (folder / "README.md").write_text("---\ntags:\n- trl\n- reward-trainer\n---\n")
    return folder


@pytest.fixture(scope="session")
def reward_reference(tiny_base, reward):
    return Reference(tiny_base, reward, 1, pad_token_id=2)  # TRL pads with the EOS if there is no pad token.
