"""`llmctl generate`: one prompt to stdout, or a file of them to a file."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl import limits
from llmctl.cli.batch_common import PromptField, Raw, print_json
from llmctl.cli.console import ConsoleReporter, err, safe
from llmctl.cli.options import with_settings
from llmctl.engine.stream import Stream
from llmctl.errors import LlmctlError, UsageError
from llmctl.events import Finish, Reasoning, Text, ToolCall
from llmctl.request import Request
from llmctl.settings import RAY, SSH, URL, Settings
from llmctl.text import decode


@with_settings(remote=(URL, SSH, RAY))
def generate(
    context: typer.Context,
    settings: Settings,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without it, or as -, stdin is read.")
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input", "-i", metavar="FILE", help="Rows to answer: JSONL, JSON, CSV, TSV or text; - is stdin."
        ),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where they go; - is stdout. Default: <input>.out.jsonl."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start the output again, and do not resume.")] = False,
    prompt_field: PromptField = None,
    raw: Raw = False,
    schema_file: Annotated[
        Path | None, typer.Option("--schema", metavar="FILE", help="A JSON schema that every answer must fit.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the answer as JSON, with its prompt and usage.")
    ] = False,
) -> None:
    """Answer one prompt, or every row of a file.

    A batch that was stopped resumes when the same command is run again.

    \b
      llmctl generate -a out/my-lora "Why is the sky blue?"
      llmctl generate -a out/my-lora -i valid.jsonl
      llmctl generate -i questions.csv --prompt-field title -o answers.jsonl
    """
    if prompt is not None or not input_file:
        _refuse_batch_flags(context)
        input_file = None
    schema = _read_schema(schema_file) if schema_file else None
    if input_file:
        from llmctl.cli.generate_batch import generate_batch

        generate_batch(settings, input_file, output_file, overwrite, prompt_field, raw, schema)
        return
    text = _prompt_text(prompt, raw)
    messages = [{"role": "user", "content": text}]
    _answer(
        settings, Request(prompt=text, schema=schema) if raw else Request(messages=messages, schema=schema), as_json
    )


def _refuse_batch_flags(context: typer.Context) -> None:
    """Their variables are left for the next batch."""
    flags = {"input_file": "--input", "output_file": "--output", "overwrite": "--overwrite"}
    for name, flag in (flags | {"prompt_field": "--prompt-field"}).items():
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            if name == "input_file":
                raise UsageError("Give a PROMPT or --input, not both.")
            raise UsageError(f"{flag} is for a batch.", "Name the file of prompts with --input.")


def _read_schema(path: Path) -> dict[str, Any]:
    from llmctl.folders import read_json

    schema = read_json(path)
    # OpenAI's wrappers around a schema would, taken as one, allow anything.
    if schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    return schema


def _prompt_text(prompt: str | None, raw: bool) -> str:
    fix = "Give one as an argument, pipe it in, or name a file with --input."
    if prompt is None and sys.stdin.isatty():
        raise UsageError("There is no prompt.", fix)
    if prompt is None or prompt == "-":
        prompt = _read_stdin()
        prompt = prompt.removesuffix("\n") if raw else prompt.rstrip("\n")
    elif len(prompt) < 256 and prompt.endswith((".jsonl", ".json", ".csv", ".tsv", ".txt")) and Path(prompt).is_file():
        ConsoleReporter().warn(f"{prompt} is taken as the prompt itself. To answer the file's rows, pass -i {prompt}.")
    if not prompt.strip():
        raise UsageError("The prompt is empty.", fix)
    return prompt


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(limits.ROW_CHARS + 1)
    if len(data) > limits.ROW_CHARS:
        raise LlmctlError(f"The prompt is larger than {limits.ROW_CHARS // limits.MIB} MiB.", "For a batch, pass -i -.")
    return decode(data, "The prompt on stdin", ConsoleReporter().warn)


def _answer(settings: Settings, request: Request, as_json: bool) -> None:
    from llmctl.open import open_engine

    reporter = ConsoleReporter()
    with open_engine(settings, reporter) as engine, engine.submit(request) as stream:
        if as_json:
            generation = stream.result()
            print_json(generation.to_json(), indent=None)
        finish = generation.finish if as_json else _show(stream)
        usage, context = finish.usage, engine.info.context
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
