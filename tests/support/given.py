"""compare on a server whose models' answers and losses are given."""

import json
from unittest import mock

from llmctl.core.errors import GenerationError
from llmctl.core.events import Finish, Prompt, PromptScores, Text, TokenScore, Usage
from llmctl.core.request import Sampling
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo, ModelInfo
from llmctl.engine.stream import Stream
from support.cli import invoke

TRUTH = ["billing", "bug", "other"] * 10


class Given(Engine):
    """Each model is (its answer to row n, its loss). An answer that ends in … was cut off, and None fails."""

    def __init__(self, models, setup=None):
        adapters = tuple(AdapterInfo(name, name) for name in models if name != "base")
        facts = ModelInfo(Sampling(temperature=0.7, top_p=0.9, max_tokens=1024), setup=setup)
        self._info = EngineInfo(
            default=adapters[0].name, base_name="tiny", adapters=adapters, models=dict.fromkeys(models, facts)
        )
        self._models = models
        self.requests = []

    def submit(self, request):
        self.requests.append(request)
        answer, loss = self._models[request.model]
        row = int(request.messages[-1]["content"] if request.messages else request.prompt)
        stream = Stream(request.model, Prompt("", []))
        if request.reference is not None:
            stream.put(PromptScores((TokenScore(0, b"", -loss * (1 + row % 3 / 10)),)), Finish("length", Usage()))
        elif answer(row) is None:
            stream.put(GenerationError("The logits are not finite.", code="not_finite"))
        else:
            stream.put(Text(answer(row)), Finish("length" if answer(row).endswith("…") else "stop", Usage()))
        return stream

    def close(self):
        pass


def right_in(count, loss):
    return lambda row: TRUTH[row] if row < count else "=bug?" if row % 2 else TRUTH[row - 1], loss


def compare_given(folder, models, *flags, truth=TRUTH, rows=None, setup=None, **options):
    """Runs compare in `folder`. The result also has the `requests` that the models got."""
    rows = rows or [{"text": str(n), "label": label} for n, label in enumerate(truth)]
    (folder / "v.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    engine = Given({"base": right_in(0, 5)} | models, setup)
    with mock.patch("llmctl.api.open.open_engine", return_value=engine):
        done = invoke("compare", "-i", "v.jsonl", "--url", "http://127.0.0.1:1", *flags, cwd=folder, **options)
    done.requests = engine.requests
    return done
