"""An answer as it arrives."""

import threading
import time

from llmctl.core.errors import LlmctlError
from llmctl.core.events import Finish, Reasoning, Text, ToolCall
from llmctl.core.request import Message
from llmctl.core.wording import counted, likeliest
from llmctl.engine.stream import Stream


class LiveAnswer:
    """An answer that grows as its stream arrives.

    A thread of its own reads the stream, so that the display can follow several answers, and the keyboard too.
    """

    def __init__(self, model: str, source: Stream | LlmctlError) -> None:
        """Starts to read. `source` is the request's stream, or the error with which the request was refused."""
        self.model = model
        self.text = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.finish: Finish | None = None
        self.error = source if isinstance(source, LlmctlError) else None
        self.stream = source if isinstance(source, Stream) else None
        self.stopped = False
        self.done = threading.Event()
        self._seconds = 0.0  # From the first event to the last.
        if self.stream:
            threading.Thread(target=self._read, args=[self.stream], daemon=True).start()
        else:
            self.done.set()

    def _read(self, stream: Stream) -> None:
        first_event_time = None
        try:
            for event in stream:
                if self.stopped:
                    break
                if first_event_time is None:
                    first_event_time = time.monotonic()
                self._seconds = time.monotonic() - first_event_time
                match event:
                    case Text():
                        self.text += event.text
                    case Reasoning():
                        self.reasoning += event.text
                    case ToolCall():
                        self.calls.append(event)
                    case Finish():
                        self.finish = event
        except LlmctlError as error:
            self.error = error
        finally:
            self.done.set()

    def stop(self) -> None:
        """Ends the answer where it stands, without waiting for the engine's step to finish."""
        if self.stream and not self.done.is_set():
            self.stopped = True
            self.stream.cancel()
            self.done.set()

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.calls)

    @property
    def is_cut_off(self) -> bool:
        return self.finish is None or self.finish.reason in ("length", "cancelled")

    def message(self) -> Message:
        """Returns the answer as an assistant's message, for the chat's history."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": [call.to_json() for call in self.calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    def summary(self, context: int | None = None) -> str:
        """Returns the line under an answer, as in "52 tokens · 41.0 tokens/s · context 118/8,192"."""
        if self.finish is None:
            return "stopped"
        usage = self.finish.usage
        if not usage.completion_tokens and (self.finish.probabilities or self.finish.score is not None):  # A head's.
            return likeliest(self.finish.probabilities) if self.finish.probabilities else "the head's score"
        count = usage.completion_tokens
        seconds = self.finish.timing.decode or self._seconds  # Other servers do not give their timing.
        used = usage.prompt_tokens + count
        parts = [counted(count, "token")]
        if count > 1 and seconds:
            parts.append(f"{(count - 1) / seconds:.1f} tokens/s")  # The first token comes from the prefill.
        if drafted := self.finish.timing.drafted_tokens:
            parts.append(f"drafts {self.finish.timing.accepted_tokens:,}/{drafted:,} accepted")
        if context:
            parts.append(f"context {used:,}/{context:,}")
        if self.finish.reason == "length":
            is_context_full = context and used >= context
            parts.append("cut off: the context is full" if is_context_full else "cut off at max_tokens")
        if self.finish.warning:
            parts.append(self.finish.warning)
        return " · ".join(parts)
