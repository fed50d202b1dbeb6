"""An Engine that says what a test tells it to, with one token for each character.

As a program it is llmctl on that engine: python -m support.scripted REPLIES.json chat
"""

import json
import sys
import threading
import time
from pathlib import Path

from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.events import Finish, Prompt, Reasoning, Text, Timing, ToolCall, Usage
from llmctl.core.request import Sampling
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo
from llmctl.engine.stream import Stream


class ScriptedEngine(Engine):
    """`replies` maps a message to steps: text, {"think"}, {"call"}, {"wait": file} or {"fail"}. Others are echoed."""

    def __init__(self, replies=None, context=4096, pause=0.0, remote=False):
        self.replies, self.context, self.pause, self.remote = replies or {}, context, pause, remote
        self.adapters = {"mine": "out/mine"}
        self.requests, self.streams = [], []

    @property
    def info(self):
        adapters = tuple(AdapterInfo(*item) for item in self.adapters.items())
        context = None if self.remote == "blind" else self.context
        defaults = Sampling(temperature=0.7, max_tokens=1024)
        return EngineInfo(default="mine", base_name="tiny", adapters=adapters, context=context, defaults=defaults)

    def render(self, request):
        return super().render(request) if self.remote else self._render(request)

    def _render(self, request):
        text = "".join(f"<{m['role']}>{m['content']}\n" for m in request.messages) + "<assistant>"
        return Prompt(text, [ord(char) for char in text])

    def load_adapter(self, name, path):
        if self.remote:
            super().load_adapter(name, path)
        if not Path(path).is_dir():
            raise LlmctlError(f"{path} does not exist.", code="adapter_not_found")
        self.adapters[name] = path

    def submit(self, request):
        prompt = self._render(request)
        if len(prompt.ids) >= self.context:
            raise RequestError("The prompt is too long.", code="context_length_exceeded")
        stream = Stream(request.model or "mine", Prompt("", []) if self.remote else prompt)
        self.requests.append(request)
        self.streams.append(stream)
        message = request.messages[-1]["content"]
        steps = self.replies.get(message, [f"{stream.model} heard {message}"])
        threading.Thread(target=self._speak, args=[stream, steps, len(prompt.ids)], daemon=True).start()
        return stream

    def _speak(self, stream, steps, prompt_tokens):
        count = 0
        for step in steps:
            match step:
                case {"wait": file}:
                    while not Path(file).exists() and not stream.cancelled:
                        time.sleep(0.01)
                    if stream.cancelled:
                        Path(f"{file}.cancelled").touch()
                        break
                case {"call": [name, arguments]}:
                    stream.put(ToolCall("call_1", name, arguments))
                case {"fail": message}:
                    stream.put(GenerationError(message))
                case _:
                    kind, text = (Text, step) if isinstance(step, str) else (Reasoning, step["think"])
                    for char in text:
                        stream.put(kind(char))
                        time.sleep(self.pause)
                    count += len(text)
        reason = "cancelled" if stream.cancelled else "stop"
        stream.put(Finish(reason, Usage(prompt_tokens, count), timing=Timing(decode=(count - 1) / 50)))

    def close(self):
        pass


if __name__ == "__main__":
    import llmctl.api.open
    from llmctl.cli.main import main

    script = json.loads(Path(sys.argv.pop(1)).read_text(encoding="utf-8"))

    def open_engine(settings, reporter):
        reporter.note("Using the scripted engine.")
        with reporter.task("Loading weights", 4_000_000, "B") as advance:
            advance(1_000_000)
            while not Path(script.get("load_after", ".")).exists():
                time.sleep(0.01)
        if "load_error" in script:
            raise LlmctlError(script["load_error"], "Mend it.")
        return ScriptedEngine(script["replies"], pause=script.get("pause", 0))

    llmctl.api.open.open_engine = open_engine
    main()
