"""llmctl with several scripted models, each of which a message can direct. It starts at once, and logs what it gets.

A model answers "NAME answer N, whole", where N counts the server's answers. These words in the last user message
change that for every model, or with `:NAME,NAME` for those:
  hold    pauses before ", whole" until `Stage.release`
  fail    fails before it writes anything
  break   fails before ", whole"
  refuse  refuses the request, with an error that names the model
  same    answers "the same"
  named   answers with just its name
"""

import json
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from llmctl.core.errors import GenerationError, RequestError
from llmctl.core.events import Finish, Text, Usage
from llmctl.core.facts import Fact, Setup
from llmctl.core.request import Sampling
from llmctl.engine.base import AdapterInfo, EngineInfo, ModelInfo
from llmctl.engine.stream import Stream
from support.scripted import ScriptedEngine

SETUP = Setup(
    precision=Fact("nf4", "guessed", "adapter_config.json"),
    template=Fact("qwen", "recorded", "args.json"),
    system=Fact(None, "verified", "trainer_state.json"),
)


class Actor(ScriptedEngine):
    def __init__(self, adapters=("mine", "other"), base="tiny", weights="first", images=False):
        super().__init__(context=1 << 30)
        defaults = Sampling(temperature=0.7)
        models = {
            name: ModelInfo(defaults, f"{name} {weights}", images="yes" if images else "", setup=SETUP)
            for name in (*adapters, "base")
        }
        listed = tuple(AdapterInfo(name, f"out/{name}") for name in adapters)
        self._described = EngineInfo(default=adapters[0], base_name=base, adapters=listed, models=models)
        self._logging = threading.Lock()

    @property
    def info(self):
        return self._described

    def submit(self, request):
        with self._logging, Path("requests.jsonl").open("a", encoding="utf-8") as log:
            self.requests.append(request)
            start = f"{request.model} answer {len(self.requests)}"
            entry = {"model": request.model, "messages": request.messages, **request.sampling.given()}
            log.write(json.dumps(entry) + "\n")
        stream = Stream(request.model, self._render(request))
        words = _directions(request)
        if "refuse" in words:
            raise RequestError(f"The template of {request.model} refused the messages.", code="template_error")
        threading.Thread(target=_answer, args=[stream, words, start], daemon=True).start()
        return stream


def _directions(request):
    """Returns the words of the last message that apply to the request's model."""
    last = request.messages[-1]
    if last["role"] == "assistant":
        return {"continue"}
    content = last["content"]
    text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
    directions = [word.partition(":") for word in text.split()]
    return {word for word, _, names in directions if not names or request.model in names.split(",")}


def _answer(stream, words, start):
    finish = Finish("stop", Usage(1, 2))
    fixed = {"continue": ", continued", "same": "the same", "named": stream.model}
    if "fail" in words:
        stream.put(GenerationError("As directed."))
    elif "break" in words:
        stream.put(Text(start), GenerationError("As directed."))
    elif texts := [text for word, text in fixed.items() if word in words]:
        stream.put(Text(texts[0]), finish)
    else:
        stream.put(Text(start))
        while "hold" in words and not Path("released").exists() and not stream.cancelled:
            time.sleep(0.02)
        stream.put(Text(", whole"), finish)


class Stage:
    """A test's side of a running actor."""

    def __init__(self, server, folder):
        self.server = server
        self.url = server.url
        self.port = server.http.base_url.port
        self.folder = folder

    def hold(self):
        (self.folder / "released").unlink(missing_ok=True)

    def release(self):
        (self.folder / "released").touch()

    def requests(self):
        """Returns the model, messages and sampling of each request that the engine was given."""
        return [json.loads(line) for line in (self.folder / "requests.jsonl").read_bytes().splitlines()]


@contextmanager
def running_actor(folder, *args, key=None, wait=True, **cast):
    """Yields a Stage. `cast` is passed to Actor. The load waits while `folder` has a file named `loading`."""
    from support.server import running_server

    program = [sys.executable, "-m", "support.actor", json.dumps(cast)]
    env = {"PYTHONPATH": Path(__file__).parent.parent}
    with running_server("-m", "tiny", *args, program=program, cwd=folder, env=env, key=key, wait=wait) as server:
        yield Stage(server, folder)


if __name__ == "__main__":
    import llmctl.api.open
    from llmctl.cli.main import main

    cast = json.loads(sys.argv.pop(1))

    def open_engine(settings, reporter, **_):
        while Path("loading").exists():
            time.sleep(0.01)
        return Actor(**cast)

    llmctl.api.open.open_engine = open_engine
    main()
