"""Seeded random use of the page in two tabs. Nothing sent or received is lost, and no request is made up."""

import json
import os
import random
import re

import pytest
from playwright.sync_api import expect

from support.browser import contents
from support.server import wait_for

SEEDS = range(int(os.environ.get("WALKS", 1)))  # More of them look for new faults.
STEPS = 30
HALF_OR_MORE = re.compile(r"answer \d")
# What a tab knows of the chats. After each step the two must come to agree.
KNOWN = """async () => {
    const [{ chatIds, triesOf }, { answersOf, pickOf, voteOf }, { isArriving }] = await Promise.all(
        ["store", "tree", "tabs"].map((name) => import(`./page/${name}.js`)));
    const textsOf = (attempt) => answersOf(attempt).map((answer) => [answer.content, isArriving(answer)]);
    return JSON.stringify(chatIds().flatMap(triesOf).map((each) => [each, textsOf(each), voteOf(each), pickOf(each)]));
}"""


class Walk:
    def __init__(self, user, stage, seed):
        self.tabs = [user, user.new_tab().ready()]
        self.stage = stage
        self.chance = random.Random(seed)
        self.asked = []
        self.seen = set()
        self.holding = set()

    def step(self):
        tab = self.chance.choice(self.tabs)
        if tab in self.holding:
            actions = [self.stop, self.stop, self.reload, self.release, self.wait]
        else:
            actions = [self.send] * 4 + [self.vote] * 2 + [self.edit, self.edit, self.retry, self.switch, self.reload]
            actions += [self.pick, self.go_on, self.other_version, self.other_chat]
        self.take(self.chance.choice(actions), tab)

    def take(self, action, tab):
        action(tab)
        wait_for(lambda: len({each.page.evaluate(KNOWN) for each in self.tabs}) == 1)
        self.seen.update(tab.page.locator(".markdown").all_text_contents())

    def message(self, directions=("", "", "hold", "hold", "break:mine", "fail:base")):
        direction = self.chance.choice(directions)
        self.asked.append(f"m{len(self.asked)} {direction}".strip())
        return self.asked[-1]

    def some(self, locator):
        """Returns one of the things that a locator finds, or None."""
        found = locator.all() or [None]
        return found[int(self.chance.random() * len(found))]  # One draw, whatever the page's own shuffle has led to.

    def settle(self, tab):
        """Waits until the try that this tab has started ends, or pauses."""
        expect(tab.page.locator(".editor")).to_have_count(0)
        if tab.questions.last.inner_text().endswith("hold"):
            expect(tab.texts).to_have_text([HALF_OR_MORE] * tab.answers.count())
            self.holding.add(tab)
        else:
            tab.idle()

    def send(self, tab):
        tab.send(self.message(), wait=False)
        self.settle(tab)

    def edit(self, tab):
        if button := self.some(tab.button("Edit")):
            button.click()
            tab.type(tab.page.get_by_label("Edited message"), self.message())
            tab.page.keyboard.press("Enter")
            self.settle(tab)

    def retry(self, tab):
        if button := self.some(tab.button("Retry")):
            tab.start(button, wait=False)
            self.settle(tab)

    def go_on(self, tab):
        if button := self.some(tab.button("Continue")):
            tab.start(button)

    def vote(self, tab):
        buttons = tab.page.locator('[data-action="vote"], [data-action="tie"]')
        if not buttons.count():
            tab.page.get_by_label("Blind").check()
            tab.send(self.message(directions=[""]))
        self.some(buttons).click()

    def pick(self, tab):
        if button := self.some(tab.button("Go on from this")):
            button.click()

    def switch(self, tab):
        tab.switch(self.chance.choice(["Blind", "Side by side", "No history"]))

    def other_version(self, tab):
        if button := self.some(tab.page.get_by_role("button", name="version", disabled=False)):
            button.click()

    def other_chat(self, tab):
        self.chance.choice([tab.button("New chat"), *tab.chats.all()]).click()

    def wait(self, tab):
        """Leaves this tab answering while the other is used."""

    def stop(self, tab):
        tab.button("Stop").click()
        self.ended(tab)

    def reload(self, tab):
        self.ended(tab.reload())

    def release(self, _):
        self.stage.release()
        for tab in list(self.holding):
            self.ended(tab)
        self.stage.hold()

    def ended(self, tab):
        expect(tab.button("Stop")).to_have_count(0)
        self.holding.discard(tab)


def visit_every_version(tab, depth=0):
    """Clicks through a chat's tree from one turn down, and yields each version of each turn while it is shown."""
    if tab.turns.count() <= depth:
        return
    turn = tab.turns.nth(depth)
    while (earlier := turn.get_by_role("button", name="Earlier version", disabled=False)).count():
        earlier.click()
    while True:
        yield turn
        yield from visit_every_version(tab, depth + 1)
        if not (later := turn.get_by_role("button", name="Later version", disabled=False)).count():
            return
        later.click()


def summary(request):
    return json.dumps([request["model"], request["seed"], contents(request)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_and_every_shown_request_was_sent(user, stage, seed):
    user.switch("Blind")
    user.button("other").click()
    walk = Walk(user, stage, seed)
    for _ in range(STEPS):
        walk.step()
    walk.take(walk.release, user)
    user.button("New chat").click()
    user.page.get_by_label("Blind").check()
    user.send(walk.message(directions=[""]))
    user.button("This is best").first.click()

    reader = user.new_tab().ready()
    user.page.close()
    got = stage.requests()
    questions, answers, shown = set(), set(), []
    for chat in reader.chats.all():
        chat.click()
        for turn in visit_every_version(reader):
            reader.idle()
            if (names := reader.button("Show the names", turn)).count():
                names.click()
            questions.add(turn.locator(".bubble").inner_text())
            answers.update(turn.locator(".markdown").all_text_contents())
            for answer in turn.locator(".answer").all():
                shown += reader.shown_requests(answer)
    assert questions == set(walk.asked)
    assert not [text for text in walk.seen if not any(answer.startswith(text) for answer in answers)]
    assert len(shown) >= len(walk.asked)
    assert set(map(summary, shown)) <= set(map(summary, got))

    downloaded = json.dumps(reader.download_chats())
    assert not [text for text in [*walk.asked, *walk.seen] if text not in downloaded]
    assert all(contents(row, "prompt") in map(contents, got) for row in reader.download_votes())
