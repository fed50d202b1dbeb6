"""A request to a model with a head: its prompt is computed, and the head's outputs are the whole answer."""

import numpy as np

from llmctl.core.events import Finish, FinishReason, Text, Usage
from llmctl.engine.active_request import ActiveRequest
from llmctl.prompts.head import cut_warning, read_outputs
from llmctl.runners.base import Outcome, Work


class HeadRequest(ActiveRequest):
    """A request that draws no token. Its sampling must have a max_tokens of 0."""

    _outputs: np.ndarray | None = None

    def work(self, count: int, draft: list[int]) -> Work:
        work = super().work(count, draft)
        work.pools = count == self.seq.pending
        work.token_types = self.stream.prompt.token_types
        return work

    def record(self, work: Work, outcome: Outcome) -> FinishReason | None:
        super().record(work, outcome)
        self._outputs = outcome.head_outputs
        return "stop" if work.pools else None

    def finish(self, reason: FinishReason) -> None:
        head = self._prompter.spec.head
        usage = Usage(self.seq.prompt_length, cached_tokens=self.seq.whole_blocks(self.seq.reused or 0))
        if head is None or self._outputs is None:  # It was cancelled.
            self.stream.put(Finish(reason, usage, timing=self._timing()))
            return
        answer = read_outputs(head, self._outputs)
        finish = Finish(
            reason,
            usage,
            timing=self._timing(),
            warning=self._prompt_warning or cut_warning(self.stream.prompt),
            probabilities=answer.probabilities,
            confidence=answer.confidence,
            score=answer.score,
        )
        self.stream.put(Text(answer.text), finish)
