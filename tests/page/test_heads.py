"""A classifier on the page."""

import pytest
from playwright.sync_api import expect

from support.heads import LABELS, Reference, make_head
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
