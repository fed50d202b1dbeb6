"""A runner with no model. Its next token is a hash of all that a sequence holds, so any slip in the cache shows."""

import zlib

from llmctl.runners.base import Outcome, Runner, Score


def next_token(adapter, tokens):
    return 3 + zlib.crc32(repr((adapter, list(tokens))).encode()) % 90


def alone(adapter, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(adapter, tokens))
    return tokens[len(prompt) :]


class LedgerRunner(Runner):
    parameters = 0

    def __init__(self, context=200, capacity=1000, max_batch=4, step_tokens=16, can_reuse=True, mixes=True):
        self.context, self.capacity, self.max_batch, self.step_tokens = context, capacity, max_batch, step_tokens
        self.can_reuse, self.mixes = can_reuse, mixes
        self.held, self.adapters, self.steps = {}, set(), []
        self.before_step = lambda works: None

    def step(self, works):
        self.before_step(works)
        assert 0 < len(works) <= self.max_batch and sum(len(work.tokens) for work in works) <= self.step_tokens
        assert len({self.group(work.adapter) for work in works}) == 1
        self.steps.append(works)
        outcomes = [self._run(work) for work in works]
        assert sum(len(tokens) for _, tokens in self.held.values()) <= self.capacity
        return outcomes

    def _run(self, work):
        adapter, tokens = self.held.setdefault(work.seq, (work.adapter, []))
        assert adapter == work.adapter and work.tokens
        start = len(tokens) + work.first_scored + 1
        tokens += work.tokens
        scores = [Score(target, -next_token(adapter, tokens[: start + n])) for n, target in enumerate(work.targets)]
        token = next_token(adapter, tokens) if work.draw else None
        return Outcome(token, Score(token, -1.0) if work.draw and work.top is not None else None, scores)

    def vocab_size(self, adapter):
        return 259

    def add_adapter(self, key, adapter):
        self.adapters.add(key)

    def remove_adapter(self, key):
        assert all(adapter != key for adapter, _ in self.held.values())
        self.adapters.remove(key)

    def reusable(self, seq, length):
        return length if self.can_reuse else 0

    def fork(self, source, seq, length):
        adapter, tokens = self.held[source]
        assert length <= len(tokens)
        self.held[seq] = (adapter, tokens[:length])

    def truncate(self, seq, length):
        self.fork(seq, seq, length)

    def group(self, adapter):
        return None if self.mixes else adapter

    def free(self, seq):
        self.held.pop(seq, None)

    def close(self):
        self.held.clear()
