"""`llmctl generate`: one prompt to stdout, or a file of them to a file."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.batch_common import Choices, Encoding, PromptField, Raw, ReferenceField, SchemaFile, read_form
from llmctl.cli.console import ConsoleReporter, err, print_json, safe
from llmctl.cli.mistakes import REPEAT_IMAGE
from llmctl.cli.options import flagged_temperature, with_settings
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.events import Finish, Reasoning, Text, ToolCall
from llmctl.core.request import Request, Sampling
from llmctl.data.columns import Chosen
from llmctl.engine.stream import Stream
from llmctl.files.folders import COMPRESSED_SUFFIXES, ROW_SUFFIXES, shards_of
from llmctl.files.images import Image, names_image
from llmctl.files.text import decode
from llmctl.settings import RAY, SSH, URL
from llmctl.settings.intent import LoadSettings, with_intent

_ROW_FILES = (*ROW_SUFFIXES, ".xlsx", *COMPRESSED_SUFFIXES)


@with_settings(remote=(URL, SSH, RAY))
def generate(
    context: typer.Context,
    settings: LoadSettings,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without it, or as -, stdin is read.")
    ] = None,
    image_files: Annotated[
        list[Path] | None,
        typer.Option("--image", metavar="FILE", help="Show a vision model this image with the prompt. Repeatable."),
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input",
            "-i",
            metavar="FILE",
            help="Rows to answer: JSONL, CSV, .xlsx, Parquet, text and more; - is stdin.",
        ),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where they go; - is stdout. Default: <input>.out.jsonl."),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(
            "--table", metavar="FILE", help="Also write the input's columns and the answers as CSV, for Excel."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start the output again, and do not resume.")] = False,
    prompt_field: PromptField = None,
    reference_field: ReferenceField = None,
    encoding: Encoding = None,
    raw: Raw = False,
    schema_file: SchemaFile = None,
    choices: Choices = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the answer as JSON, with its prompt and usage.")
    ] = False,
) -> None:
    """Answer one prompt, or every row of a file.

    A batch that was stopped resumes when the same command is run again.

    \b
      llmctl generate -a out/my-lora "Why is the sky blue?"
      llmctl generate -a out/my-lora --image receipt.jpg "What is the total?"
      llmctl generate -a out/my-lora -i valid.jsonl
      llmctl generate -i questions.csv --prompt-field title -o answers.jsonl
      llmctl generate -i tickets.xlsx --choices billing,bug,other --table labelled.csv
    """
    if prompt is not None or not input_file:
        _refuse_batch_flags(context)
        input_file = None
    if image_files and (input_file or raw):
        message = "--image goes with one PROMPT, through the chat template."
        raise UsageError(message, "Leave out --raw." if raw else 'In a file, give the rows an "images" key.')
    form = read_form(schema_file, choices)
    temperature = flagged_temperature(context)
    if form.choices and temperature is None and settings.sampling.temperature != 0:
        # A temperature that was set for chatting must not draw a label by lot.
        settings = replace(settings, sampling=replace(settings.sampling, temperature=0))
    if input_file:
        from llmctl.cli.generate_batch import generate_batch

        generate_batch(
            settings,
            input_file,
            output_file,
            table=table,
            overwrite=overwrite,
            chosen=Chosen(prompt_field, reference_field),
            encoding=encoding,
            raw=raw,
            form=form,
            choice_temperature=temperature,
        )
        return
    if image_files and names_image(prompt) and os.path.isfile(prompt or ""):
        raise UsageError(f"{prompt} is an image, and not a prompt.", REPEAT_IMAGE)
    text = _prompt_text(prompt, raw, encoding)
    if not image_files and "<image>" in text:
        ConsoleReporter().warn("The prompt has <image> and there is no --image, so the tag is sent as text.")
    request = Request(prompt=text) if raw else Request(messages=[{"role": "user", "content": text}])
    if image_files:
        settings = with_intent(settings, only_images=True)
        request = _with_images(request, image_files)
    if form.choices:
        request = replace(request, sampling=Sampling(temperature=temperature))
    _answer(settings, form.on(request), as_json)


def _with_images(request: Request, files: list[Path]) -> Request:
    from llmctl.data.pictures import with_images

    return replace(request, messages=with_images(request.messages or [], [Image.from_file(file) for file in files]))


def _refuse_batch_flags(context: typer.Context) -> None:
    """Their variables are left for the next batch."""
    flags = {"input_file": "--input", "output_file": "--output", "overwrite": "--overwrite"}
    for name, flag in (
        flags | {"table": "--table", "prompt_field": "--prompt-field", "reference_field": "--reference-field"}
    ).items():
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            if name == "input_file":
                raise UsageError("Give a PROMPT or --input, not both.")
            raise UsageError(f"{flag} is for a batch.", "Name the file of prompts with --input.")


def _prompt_text(prompt: str | None, raw: bool, encoding: str | None) -> str:
    fix = "Give one as an argument, pipe it in, or name a file with --input."
    if prompt is None and sys.stdin.isatty():
        raise UsageError("There is no prompt.", fix)
    if prompt is None or prompt == "-":
        prompt = _read_stdin(encoding)
        prompt = prompt.removesuffix("\n") if raw else prompt.rstrip("\n")
    elif len(prompt) < 256 and os.path.exists(prompt) and (meant := _meant(prompt)):
        ConsoleReporter().warn(f"{prompt} is taken as the prompt itself. {meant} {prompt}.")
    if not prompt.strip():
        raise UsageError("The prompt is empty.", fix)
    return prompt


def _meant(path: str) -> str | None:
    """For a prompt that names a file or a folder. A word such as "docs" may well be a prompt."""
    from llmctl.adapters.find import runs_under

    if os.path.isfile(path):
        if names_image(path):
            return "To ask about it, pass a prompt and --image"
        return "To answer the file's rows, pass -i" if path.lower().endswith(_ROW_FILES) else None
    if os.path.isfile(os.path.join(path, "dataset_dict.json")) or shards_of(Path(path)):
        return "To answer the data set's rows, pass -i"
    is_path = "/" in path or os.sep in path or any(runs_under(Path(path), depth=2))
    return "To load an adapter from that folder, pass -a" if is_path else None


def _read_stdin(encoding: str | None) -> str:
    data = sys.stdin.buffer.read(limits.ROW_CHARS + 1)
    if len(data) > limits.ROW_CHARS:
        raise LlmctlError(f"The prompt is larger than {limits.ROW_CHARS // limits.MIB} MiB.", "For a batch, pass -i -.")
    return decode(data, "The prompt on stdin", ConsoleReporter().warn, encoding)


def _answer(settings: LoadSettings, request: Request, as_json: bool) -> None:
    from llmctl.api.open import open_engine

    reporter = ConsoleReporter()
    with open_engine(settings, reporter) as engine, engine.submit(request) as stream:
        if settings.intent.only_images and stream.prompt.ids:  # On a CPU, this can take minutes.
            reporter.note(f"Reading the prompt: {len(stream.prompt.ids):,} tokens, with its images.")
        if as_json:
            generation = stream.result()
            print_json(generation.to_json(), indent=None)
        finish = generation.finish if as_json else _show(stream)
        usage, context = finish.usage, engine.info.context
    if finish.probabilities and not as_json:
        likeliest = sorted(finish.probabilities.items(), key=lambda pair: -pair[1])
        reporter.note(", ".join(f"{choice} {chance:.1%}" for choice, chance in likeliest))
    if finish.warning:
        reporter.warn(finish.warning)
    elif finish.reason == "length":
        is_full = context is not None and usage.prompt_tokens + usage.completion_tokens >= context
        limit = f"the context of {context} is full" if is_full else "--max-tokens allows more"
        reporter.warn(f"The answer was cut off after {usage.completion_tokens} tokens; {limit}.")


def _show(stream: Stream) -> Finish:
    """The answer goes to stdout as it comes, exactly if that is a pipe; reasoning goes to stderr."""
    clean = safe if sys.stdout.isatty() else str
    mid_line = thinking = False
    try:
        for event in stream:
            if thinking and not isinstance(event, Reasoning):
                err.print()
            if thinking := isinstance(event, Reasoning):
                err.print(event.text, style="dim", end="", soft_wrap=True)
            elif isinstance(event, Text) and event.text:
                print(clean(event.text), end="", flush=True)
                mid_line = not event.text.endswith("\n")
            elif isinstance(event, ToolCall):
                print(end="\n" * mid_line)
                print_json(event.to_json(), indent=None)
                mid_line = False
            elif isinstance(event, Finish):
                finish = event
    finally:
        print(end="\n" * mid_line, flush=True)
    return finish
