"""An engine without a model, that repeats the last message. As a script, it is llmctl with that engine."""

import queue
import threading
import time
from dataclasses import replace

from llmctl.core.errors import EngineGone, GenerationError, RequestError
from llmctl.core.events import Finish, Prompt, Text, Usage
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo, OldFingerprints
from llmctl.engine.stream import Stream


class EchoEngine(Engine):
    """The prompts "refuse", "fail" and "long" do as they say; one in `held` is answered only by `release()`."""

    def __init__(self, adapters=("lora",), *, fingerprint="one", lasts=None, held=(), starved=(), pause=0.0, keep=True):
        listed = tuple(AdapterInfo(name, f"out/{name}") for name in adapters)
        self._info = replace(EngineInfo(default=adapters[0], base_name="tiny", adapters=listed), max_batch=2)
        self._info = replace(self._info, fingerprint=fingerprint)
        self.requests, self.holding, self.submitted = [], [], 0
        self._lasts, self._held, self._pause, self._keep = lasts, held, pause, keep
        self._starved = starved
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def info(self):
        return self._info

    def submit(self, request):
        text = request.messages[-1]["content"] if request.messages else request.prompt
        if request.model not in (None, "base", *(adapter.name for adapter in self.info.adapters)):
            raise RequestError(f"No model is named {request.model!r}.", code="model_not_found")
        if request.reference is not None:
            raise RequestError("This engine cannot score.", code="unsupported")
        if text == "refuse":
            raise RequestError("The prompt is too long.", code="context_length_exceeded")
        self.submitted += 1
        self.requests += [request] * self._keep
        stream = Stream(request.model or self.info.default, Prompt(text, []))
        if self._lasts is not None and self.submitted > self._lasts:
            self._queue.put((stream, EngineGone("The connection was lost.")))
        elif text in self._starved:
            self._queue.put((stream, GenerationError("Out of memory.", code="out_of_memory")))
        elif text in self._held:
            self.holding.append(stream)
        else:
            self._queue.put((stream, GenerationError("The step failed.") if text == "fail" else None))
        return stream

    def old_fingerprints(self, model):
        return OldFingerprints(v1=self._info.fingerprint)

    def release(self):
        while self.holding:
            self._queue.put((self.holding.pop(), None))

    def close(self):
        self._queue.put(None)

    def _work(self):
        for stream, error in iter(self._queue.get, None):
            time.sleep(self._pause)
            text = stream.prompt.text
            answer = [Text(text if stream.model == "base" else text.upper())]
            stream.put(*[error] if error else [*answer, Finish("length" if text == "long" else "stop", Usage(1, 2))])


if __name__ == "__main__":
    import os

    import llmctl.api.open
    from llmctl.cli.main import main

    pause = float(os.environ.get("ECHO_PAUSE", 0))
    llmctl.api.open.open_engine = lambda settings, reporter: EchoEngine(pause=pause, keep=False)
    main()
