"""A classifier and a reward model on the page."""

import pytest
from playwright.sync_api import expect

from support.heads import LABELS, Reference, chat, make_head
from support.server import running_server


@pytest.mark.slow
def test_each_message_is_classified_alone(visit, tiny_base, tmp_path):
    adapter = make_head(tmp_path / "tickets", tiny_base, facts={"labels": LABELS})
    reference = Reference(tiny_base, adapter)
    with running_server("-a", adapter, "--dtype", "fp32", cwd=tmp_path) as server:
        user = visit(server).ready()
        for text in ("Refund me", "It crashed"):
            user.send(text)
            probability, label = max(zip(reference.probabilities(text), LABELS, strict=True))
            expect(user.texts.first).to_have_text(label)
            expect(user.answers.first.locator(".figures")).to_contain_text(f"{label} {probability:.1%}")


@pytest.mark.slow
def test_a_reward_model_says_how_to_give_it_an_answer(visit, tiny_base, tmp_path):
    adapter = make_head(tmp_path / "judge", tiny_base, 1, facts={"head_kind": "reward"})
    score = Reference(tiny_base, adapter, 1).logits(chat("Hi", "Yes")).item()
    with running_server("-a", adapter, "--dtype", "fp32", cwd=tmp_path) as server:
        user = visit(server).ready()
        user.send("Hi")
        expect(user.answers.first).to_contain_text("|||")
        user.send("Hi ||| Yes")
        expect(user.texts.first).to_contain_text(f"{score:.6f}"[:-4])
