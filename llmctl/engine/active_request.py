"""One accepted request: what it asks of each step, and the events that each outcome becomes."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from llmctl.core.errors import GenerationError, too_long
from llmctl.core.events import Finish, FinishReason, PromptScores, Timing, TokenScore, Usage
from llmctl.core.request import Sampling
from llmctl.engine.confidence import AnswerTokens
from llmctl.engine.sequence import CACHE_BLOCK, Sequence
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import Chat
from llmctl.prompts.prompter import Prompter
from llmctl.runners import sampler
from llmctl.runners.base import Draw, Outcome, Score, Work

if TYPE_CHECKING:
    import numpy as np

    from llmctl.prompts.processor import PlacedImage


class ActiveRequest:
    """A request in progress. It makes the Work for each step, and turns each Outcome into events."""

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
        """`sampling` must have its defaults filled in, and a max_tokens that fits the context."""
        prompt = stream.prompt
        self.stream = stream
        self.seq = Sequence([*prompt.ids, *prompt.reference_ids], adapter, images=images)
        self.seq.cache_salt = request.cache_salt
        self.seq.cache_block = CACHE_BLOCK if request.from_client else 1
        self.shares_drafts = request.shares_drafts and request.cache_salt is None
        self.prediction = prediction
        self._prompt_warning = prompter.warning(request)
        self._drafted = 0
        self._accepted = 0
        self._streams_scores = request.logprobs is not None
        self._answer_tokens = AnswerTokens() if request.confidence else None
        self._top_logprobs = (request.logprobs or 0) if request.confidence else request.logprobs
        self._sampling = sampling
        self._prompter = prompter
        self._reader = prompter.reader(request, prompt, sampling)
        turn_ends = (length for length, token in enumerate(prompt.ids, 1) if token in self._reader.stop_ids)
        self.seq.first_turn_end = next(turn_ends, 0)
        self._constraint = prompter.constraint(request, prompt) if sampling.max_tokens else None
        self._seed = sampler.seed_for(sampling)
        self._scores: list[TokenScore] = []
        if request.score_prompt:
            self.seq.first_unscored = 1  # Nothing precedes the first token, so it has no score.
            self._scores.append(TokenScore(prompt.ids[0], prompter.piece(prompt.ids[0]), None))
        elif request.reference is not None:
            self.seq.first_unscored = len(prompt.ids)
        self._queued_at = time.perf_counter()
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    @property
    def is_decoding(self) -> bool:
        """Whether the prompt has been computed, so that each step now runs just the newest token."""
        return self.seq.pending == 1 and self._answer_length > 0

    @property
    def tokens_left(self) -> int:
        return (self._sampling.max_tokens or 0) - self._answer_length

    @property
    def is_sampled(self) -> bool:
        return sampler.is_sampled(self._sampling)

    def is_stop(self, token: int) -> bool:
        """Returns whether a token would end the answer."""
        return token in self._reader.stop_ids and not self._sampling.ignore_eos

    def fit_context(self, context: int) -> None:
        """Lowers max_tokens to fit a context that has shrunk. Raises RequestError if the request cannot go on in it."""
        max_tokens = self._sampling.max_tokens or 0
        least_room = 1 if max_tokens else 0
        if len(self.seq.tokens) + least_room > context:
            raise too_long(context, len(self.seq.tokens), "messages", has_images=bool(self.seq.images))
        self._sampling = replace(self._sampling, max_tokens=min(max_tokens, context - self.seq.prompt_length))

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens in which the request's grammar leaves no choice."""
        return self._constraint.forced() if self._constraint else []

    def work(self, count: int, draft: list[int]) -> Work:
        """Returns the request's share of a step: `count` pending tokens, and a `draft` of the next ones to check."""
        self._started_at = self._started_at or time.perf_counter()
        seq = self.seq
        end = seq.computed + count
        work = Work(
            seq.id,
            seq.tokens[seq.computed : end] + draft,
            seq.adapter,
            drafted=len(draft),
            top=self._top_logprobs,
            snapshots=seq.snapshots,
            undoable=bool(draft),
            is_long=seq.is_long,
            images=seq.images,
            image_runs=seq.image_runs(count),
        )
        if seq.first_unscored is not None and seq.first_unscored <= end:
            work.targets = seq.tokens[seq.first_unscored : end + 1]
            work.first_scored = seq.first_unscored - 1 - seq.computed
        if end == len(seq.tokens) and self._sampling.max_tokens:
            work.draw = self._next_draw()
        return work

    def draft_work(self, guessed: list[int]) -> Work:
        """Returns the request's share of a draft model's step, which guesses the token after those `guessed` so far."""
        seq = self.seq
        history = seq.tokens + guessed
        draw = self._draw_after(history) if guessed else self._next_draw()  # A grammar knows only the next token.
        return Work(seq.id, history[-1:], seq.adapter, draw, top=0, is_long=seq.is_long, images=seq.images)

    def record(self, work: Work, outcome: Outcome) -> FinishReason | None:
        """Streams a step's outcome, with the guesses that were right. Returns the reason if the request is over."""
        draft_start = len(work.tokens) - work.drafted
        self._record_outcome(draft_start, outcome)
        self._drafted += work.drafted
        # Each token is drawn as it would be with no draft. A right guess only means that the next logits are at hand.
        for guess, logits in zip(work.tokens[draft_start:], outcome.after_drafted, strict=True):
            if self._finish_reason() or self.seq.tokens[-1] != guess:
                break
            self._accepted += 1
            self._record_outcome(1, sampler.draw_from(logits, self._next_draw(), self._top_logprobs))
        return self._finish_reason()

    def finish(self, reason: FinishReason) -> None:
        """Ends the stream with the text that was held back, and then a Finish."""
        events = self._reader.close()
        if reason == "stop" and self._reader.called_tools:
            reason = "tool_calls"
        cached = self.seq.whole_blocks(self.seq.reused or 0)
        usage = Usage(self.seq.prompt_length, self._answer_length, cached, self._reader.reasoning_tokens)
        answer_warning = None if reason == "cancelled" else self._reader.warning(cut_off=reason == "length")
        warning = " ".join(filter(None, (self._prompt_warning, answer_warning))) or None
        finish = Finish(reason, usage, self._reader.stop_string, self._timing(), warning)
        if self._answer_tokens and reason != "cancelled":
            self._answer_tokens.add_events(events)
            finish = replace(finish, confidence=self._answer_tokens.confidence())
        self.stream.put(*events, finish)

    def _timing(self) -> Timing:
        now = time.perf_counter()
        started_at = self._started_at or now
        first_token_at = self._first_token_at or now
        queue = started_at - self._queued_at
        prefill = first_token_at - started_at
        decode = now - first_token_at
        return Timing(queue, prefill, decode, self._drafted, self._accepted)

    @property
    def _answer_length(self) -> int:
        return len(self.seq.tokens) - self.seq.prompt_length

    def _next_draw(self) -> Draw:
        allowed = self._constraint.allowed() if self._constraint else None
        return self._draw_after(self.seq.tokens, allowed)

    def _draw_after(self, history: list[int], allowed: "np.ndarray | None" = None) -> Draw:
        random = sampler.random_at(self._seed, len(history) - self.seq.prompt_length)
        return Draw(self._sampling, random, history, self.seq.prompt_length, allowed)

    def _finish_reason(self) -> FinishReason | None:
        if self._reader.finished:
            return "stop"
        # A request that may write nothing still has to compute its prompt, for the scores.
        if self.tokens_left <= 0 and (self._answer_length or not self.seq.pending):
            return "length"
        return None

    def _record_outcome(self, computed: int, outcome: Outcome) -> None:
        if outcome.error:
            raise GenerationError(outcome.error)
        self.seq.advance(computed)
        if self.seq.first_unscored is not None:
            self._record_scores(self.seq.first_unscored, outcome.target_scores)
        if outcome.token is not None:
            self._record_token(outcome.token, outcome.score)

    def _record_scores(self, first: int, scores: list[Score]) -> None:
        """Keeps the scores of the prompt's tokens from position `first` on, and streams all after the last."""
        self._scores += map(self._with_text, scores)
        self.seq.first_unscored = first + len(scores)
        if self.seq.first_unscored == self.seq.prompt_length:
            self.seq.first_unscored = None
            self.stream.put(PromptScores(tuple(self._scores)))

    def _record_token(self, token: int, score: Score | None) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()
        self.seq.tokens.append(token)
        reasoning_before = self._reader.reasoning_tokens
        events = self._reader.push(token)
        token_score = self._with_text(score) if score else None
        if token_score and self._answer_tokens:
            self._answer_tokens.add_token(token_score, is_reasoning=self._reader.reasoning_tokens > reasoning_before)
            self._answer_tokens.add_events(events)
        if token_score and self._streams_scores:
            events = [token_score, *events]
        self.stream.put(*events)
        if self._constraint and not self._reader.finished:
            self._constraint.accept(token)

    def _with_text(self, score: Score) -> TokenScore:
        """Returns a runner's score as an event, in which each token has its text."""
        piece = self._prompter.piece
        top = tuple(TokenScore(token, piece(token), logprob) for token, logprob in score.top)
        return TokenScore(score.token, piece(score.token), score.logprob, top)
