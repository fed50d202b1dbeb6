"""One accepted request: what it asks of each step, and the events that each outcome becomes."""

import time
from typing import TYPE_CHECKING

from llmctl.core.errors import GenerationError
from llmctl.core.events import Event, Finish, FinishReason, PromptScores, Timing, TokenScore, Usage
from llmctl.core.request import Sampling
from llmctl.engine.sequence import CACHE_BLOCK, Sequence
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import Chat
from llmctl.prompts.prompter import Prompter
from llmctl.runners import sampler
from llmctl.runners.base import Draw, Outcome, Score, Work

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage


class ActiveRequest:
    def __init__(
        self,
        request: Chat,
        sampling: Sampling,
        stream: Stream,
        prompter: Prompter,
        adapter: str | None,
        prediction: list[int],
        images: "tuple[PlacedImage, ...]" = (),
    ) -> None:
        """`sampling` has its defaults filled in, and a max_tokens that fits the context."""
        prompt = stream.prompt
        self.stream = stream
        self.seq = Sequence([*prompt.ids, *prompt.reference_ids], adapter, images=images)
        self.seq.cache_salt = request.cache_salt
        self.seq.block = CACHE_BLOCK if request.from_client else 1
        self.shares_drafts = request.shares_drafts and request.cache_salt is None
        self.prediction = prediction
        self._prompt_warning = prompter.warning(request)
        self._drafted = self._accepted = 0
        self._top = request.logprobs
        self._sampling = sampling
        self._prompter = prompter
        self._reader = prompter.reader(request, prompt, sampling)
        self.seq.first_turn = next((n for n, token in enumerate(prompt.ids, 1) if token in self._reader.stop_ids), 0)
        self._constraint = prompter.constraint(request, prompt) if sampling.max_tokens else None
        self._random = sampler.random_for(sampling)
        self._scores: list[TokenScore] = []
        if request.score_prompt:
            self.seq.unscored = 1
            self._scores.append(TokenScore(prompt.ids[0], prompter.piece(prompt.ids[0]), None))
        elif request.reference is not None:
            self.seq.unscored = len(prompt.ids)
        self._queued = time.perf_counter()
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def is_decoding(self) -> bool:
        return self.seq.pending == 1 and self._written > 0

    @property
    def tokens_left(self) -> int:
        return (self._sampling.max_tokens or 0) - self._written

    def forced_tokens(self) -> list[int]:
        return self._constraint.forced() if self._constraint else []

    def work(self, count: int, draft: list[int]) -> Work:
        """The request's share of a step that runs `count` of its tokens, and checks a draft of the next ones."""
        self._started = self._started or time.perf_counter()
        seq, end = self.seq, self.seq.computed + count
        work = Work(seq.id, seq.tokens[seq.computed : end] + draft, seq.adapter, drafted=len(draft), top=self._top)
        work.snapshots, work.is_long, work.undoable = seq.snapshots, seq.is_long, bool(draft)
        work.images = seq.images
        if seq.unscored is not None and seq.unscored <= end:
            work.targets = seq.tokens[seq.unscored : end + 1]
            work.first_scored = seq.unscored - 1 - seq.computed
        if end == len(seq.tokens) and self._sampling.max_tokens:
            work.draw = self._draw()
        return work

    def record(self, work: Work, outcome: Outcome) -> FinishReason | None:
        """Pass on what a step gave. Returns the reason if the request is now over."""
        self._record(len(work.tokens) - work.drafted, outcome)
        self._drafted += work.drafted
        # Each token is drawn as it would be with no draft. A right guess only means that the next logits are at hand.
        for guess, logits in zip(work.tokens[len(work.tokens) - work.drafted :], outcome.after_drafted, strict=True):
            if self._ending() or self.seq.tokens[-1] != guess:
                break
            self._accepted += 1
            self._record(1, sampler.draw_from(logits, self._draw(), self._top))
        return self._ending()

    def finish(self, reason: FinishReason) -> None:
        events = self._reader.close()
        if reason == "stop" and self._reader.called_tools:
            reason = "tool_calls"
        cached = self.seq.whole_blocks(self.seq.reused or 0)
        usage = Usage(self.seq.prompt_length, self._written, cached, self._reader.reasoning_tokens)
        now = time.perf_counter()
        started, first_token = self._started or now, self._first_token or now
        timing = Timing(started - self._queued, first_token - started, now - first_token, self._drafted, self._accepted)
        answer_warning = None if reason == "cancelled" else self._reader.warning(cut_off=reason == "length")
        warning = " ".join(filter(None, (self._prompt_warning, answer_warning))) or None
        self.stream.put(*events, Finish(reason, usage, self._reader.stop_string, timing, warning))

    @property
    def _written(self) -> int:
        return len(self.seq.tokens) - self.seq.prompt_length

    def _draw(self) -> Draw:
        allowed = self._constraint.allowed() if self._constraint else None
        return Draw(self._sampling, self._random, self.seq.tokens, self.seq.prompt_length, allowed)

    def _ending(self) -> FinishReason | None:
        if self._reader.finished:
            return "stop"
        return "length" if self.tokens_left <= 0 and (self._written or not self.seq.pending) else None

    def _record(self, computed: int, outcome: Outcome) -> None:
        if outcome.error:
            raise GenerationError(outcome.error)
        self.seq.computed += computed
        if self.seq.unscored is not None:
            self._record_scores(self.seq.unscored, outcome.target_scores)
        if outcome.token is not None:
            self._record_token(outcome.token, outcome.score)

    def _record_scores(self, first: int, scores: list[Score]) -> None:
        self._scores += map(self._named, scores)
        self.seq.unscored = first + len(scores)
        if self.seq.unscored == self.seq.prompt_length:
            self.seq.unscored = None
            self.stream.put(PromptScores(tuple(self._scores)))

    def _record_token(self, token: int, score: Score | None) -> None:
        self._first_token = self._first_token or time.perf_counter()
        self.seq.tokens.append(token)
        events: list[Event] = [self._named(score)] if score else []
        self.stream.put(*events, *self._reader.push(token))
        if self._constraint and not self._reader.finished:
            self._constraint.accept(token)

    def _named(self, score: Score) -> TokenScore:
        piece = self._prompter.piece
        top = tuple(TokenScore(token, piece(token), logprob) for token, logprob in score.top)
        return TokenScore(score.token, piece(score.token), score.logprob, top)
