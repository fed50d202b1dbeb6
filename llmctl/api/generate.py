"""Answers one prompt. This is what `llmctl generate PROMPT` does, once the prompt has been read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from llmctl.core.events import Finish
from llmctl.core.reporter import Reporter
from llmctl.core.request import Form, Request, Sampling
from llmctl.engine.stream import Stream
from llmctl.files.images import Image
from llmctl.settings.intent import LoadSettings, with_intent


def with_greedy_default(settings: LoadSettings, temperature: float | None) -> LoadSettings:
    """Returns greedy settings, unless the command itself gave a `temperature`.

    A temperature that a file or a variable set for chatting must not draw a label by lot.
    """
    if temperature is None and settings.sampling.temperature != 0:
        return replace(settings, sampling=replace(settings.sampling, temperature=0))
    return settings


@contextmanager
def answering(
    settings: LoadSettings,
    reporter: Reporter,
    *,
    prompt: str,
    images: Sequence[Path],
    raw: bool,
    form: Form,
    temperature: float | None,
) -> Iterator[tuple[Stream, int | None]]:
    """Loads the model and submits the prompt. Yields the answer's stream, and the model's context in tokens."""
    from llmctl.api.open import open_engine

    if not images and "<image>" in prompt:
        reporter.warn("The prompt has <image> and there is no --image, so the tag is sent as text.")
    request = Request(prompt=prompt) if raw else Request(messages=[{"role": "user", "content": prompt}])
    if images:
        settings = with_intent(settings, needs_images=True)
        request = _with_images(request, images)
    if form.choices:
        request = replace(request, sampling=Sampling(temperature=temperature))
        settings = with_greedy_default(settings, temperature)
    request = replace(request, confidence=True)
    with open_engine(settings, reporter) as engine, engine.submit(form.on(request)) as stream:
        if images and stream.prompt.ids:  # On a CPU, this can take minutes.
            reporter.note(f"Reading the prompt: {len(stream.prompt.ids):,} tokens, with its images.")
        yield stream, engine.info.context


def finish_warning(finish: Finish, context: int | None) -> str | None:
    """Returns what the user should be told about how an answer ended, if anything."""
    if finish.warning:
        return finish.warning
    if finish.reason != "length":
        return None
    usage = finish.usage
    is_context_full = context is not None and usage.prompt_tokens + usage.completion_tokens >= context
    limit = f"the context of {context} is full" if is_context_full else "--max-tokens allows more"
    return f"The answer was cut off after {usage.completion_tokens} tokens; {limit}."


def _with_images(request: Request, files: Sequence[Path]) -> Request:
    from llmctl.data.pictures import with_images

    images = [Image.from_file(file) for file in files]
    return replace(request, messages=with_images(request.messages or [], images))
