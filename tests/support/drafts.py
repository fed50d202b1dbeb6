"""Requests of every kind for the tests of drafts, and what must be the same in their answers."""

from dataclasses import replace

from llmctl.api.open import open_engine
from llmctl.core.request import Request, Sampling
from llmctl.settings import Settings
from support.folders import Listener

SCHEMA = {
    "type": "object",
    "properties": {"category": {"enum": ["billing", "bug"]}, "items": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["category", "items"],
    "additionalProperties": False,
}
CHAT = [{"role": "user", "content": "Say it again."}]


def engine(adapter, reporter=None, serving=False, **settings):
    settings = Settings(adapters=(str(adapter),), **{"runner": "fast", "quant": "nf4"} | settings)
    return open_engine(settings, reporter or Listener(), serving=serving)


def any_request(choose):
    """A few favoured letters make an answer repeat itself, so that drafts are partly right."""
    letters = choose.sample(range(67, 93), choose.choice([2, 3]))
    sampling = Sampling(
        max_tokens=choose.randint(1, 70),
        temperature=choose.choice([0, 0.5, 1]),
        top_p=choose.choice([1, 0.8]),
        top_k=choose.choice([0, 3]),
        seed=choose.randrange(100),
        logit_bias=dict.fromkeys(letters, 9) | {2: choose.choice([-100, 5])},
        repetition_penalty=choose.choice([1, 1.3]),
        frequency_penalty=choose.choice([0, 0.2]),
        stop=["".join(chr(30 + letter) for letter in choose.choices(letters, k=5))],
    )
    request = Request(messages=CHAT, model=choose.choice([None, "base"]), sampling=sampling, logprobs=2)
    if choose.random() < 0.3:
        return replace(request, schema=SCHEMA)
    return replace(request, messages=None, prompt=choose.choices(letters, k=choose.randint(1, 150)))


def numbers(answer):
    return answer.text, answer.scores, answer.finish.reason, answer.finish.usage.completion_tokens
