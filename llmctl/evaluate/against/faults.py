"""The faults that deployments usually have, each as a change to the request that the local model gets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from llmctl.core.errors import RequestError
from llmctl.core.request import BASE, Request
from llmctl.engine.base import Engine
from llmctl.evaluate.agreement import Cause
from llmctl.prompts.messages import has_images, is_system

# Built-in formats that a program may fall back on, or that a Modelfile may have been copied with.
_USUAL_TEMPLATES = ("chatml", "qwen", "smollm2", "llama3", "llama2", "mistral", "gemma", "phi", "alpaca", "vicuna")
_NO_TEMPLATE = "empty"


@dataclass(frozen=True)
class Fault:
    """One way of running the model wrongly."""

    cause: Cause
    how: str  # Words that follow "run", as in "without its adapter".
    apply: Callable[[Request], Request]  # It raises RequestError for a request that cannot have this fault.


NO_FAULT = Fault("precision", "", lambda request: request)  # For an engine that was loaded at another precision.


def usual_faults(engine: Engine, model: str) -> Iterator[Fault]:
    """Yields the faults to try on an engine's model. Of two that give the same answers, the earlier is named."""
    if model != BASE:
        yield Fault("no_adapter", "without its adapter", _for_base)
        yield Fault("no_adapter", "without its adapter", partial(_with_prompt_of, engine, model, BASE))
    yield Fault("system_prompt", "without the system prompt that llmctl adds", _as_sent)
    yield Fault("system_prompt", "without the rows' system prompt", _without_system)
    yield Fault("template", "with a chat template around the raw prompt", _as_chat)
    yield Fault("template", "with a template that leaves out the tools", _without_tools)
    if model != BASE:
        yield Fault("template", "with the base's template", partial(_with_prompt_of, engine, BASE, model))
    for template in (*_USUAL_TEMPLATES, _NO_TEMPLATE):
        how = "with no chat template" if template == _NO_TEMPLATE else f"with the template {template}"
        yield Fault("template", how, partial(_with_template, template, _as_sent))
        yield Fault("template", how, partial(_with_template, template, NO_FAULT.apply))
    yield Fault("template", "with no chat template", _as_bare_question)


def _as_sent(request: Request) -> Request:
    return replace(request, adds_system=False)


def _for_base(request: Request) -> Request:
    return replace(_as_sent(request), model=BASE)


def _without_system(request: Request) -> Request:
    if not request.messages:
        return request
    return replace(_as_sent(request), messages=[message for message in request.messages if not is_system(message)])


def _without_tools(request: Request) -> Request:
    return replace(request, tools=None, tool_choice=None)


def _with_template(template: str, change: Callable[[Request], Request], request: Request) -> Request:
    return replace(change(request), template=template)


def _as_chat(request: Request) -> Request:
    """Returns a raw prompt as a user's message, which is how Ollama takes one."""
    if request.messages:
        return request
    return replace(request, prompt=None, messages=[{"role": "user", "content": request.prompt}])


def _as_bare_question(request: Request) -> Request:
    """Returns the last message as a raw prompt, which is what Ollama's default template makes of a chat."""
    question = request.messages[-1].get("content") if request.messages else None
    if not isinstance(question, str):
        return request
    return Request(prompt=question, model=request.model, sampling=request.sampling, logprobs=request.logprobs)


def _with_prompt_of(engine: Engine, prompted: str, answering: str, request: Request) -> Request:
    """Returns a request that gives the model `answering` the very prompt that the model `prompted` would get."""
    if has_images(request.messages):
        raise RequestError("A prompt with an image cannot be given as tokens.", code="unsupported")
    ids = engine.render(replace(request, model=prompted)).ids
    return Request(prompt=ids, model=answering, sampling=request.sampling, logprobs=request.logprobs)
