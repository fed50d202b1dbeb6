"""`llmctl generate`: one prompt to stdout, or a file of them to a file."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from llmctl.api.generate import answering, finish_warning
from llmctl.api.row_files import canonical_encoding, read_form
from llmctl.cli.console import ConsoleReporter, err, print_json, safe
from llmctl.cli.mistakes import REPEAT_IMAGE
from llmctl.cli.options import flagged_temperature, with_settings
from llmctl.cli.row_options import Choices, Encoding, PromptField, Raw, ReferenceField, SchemaFile
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.events import Finish, Reasoning, Text, ToolCall
from llmctl.core.reporter import Reporter
from llmctl.core.wording import likeliest
from llmctl.data.columns import Chosen
from llmctl.engine.stream import Stream
from llmctl.files.folders import COMPRESSED_SUFFIXES, ROW_SUFFIXES, shards_of
from llmctl.files.images import names_image
from llmctl.files.text import decode
from llmctl.settings import RAY, SSH, URL
from llmctl.settings.intent import LoadSettings

_ROW_FILES = (*ROW_SUFFIXES, ".xlsx", *COMPRESSED_SUFFIXES)
_LONGEST_PATH = 255  # A longer prompt is not looked for on the disk.
_BATCH_FLAGS = {  # By the name of their parameter.
    "output_file": "--output",
    "overwrite": "--overwrite",
    "table": "--table",
    "min_confidence": "--min-confidence",
    "prompt_field": "--prompt-field",
    "reference_field": "--reference-field",
}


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
    min_confidence: Annotated[
        float | None,
        typer.Option("--min-confidence", metavar="P", help="Mark each answer with a lower confidence as needs_review."),
    ] = None,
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
      llmctl generate -i tickets.xlsx --choices @labels.txt --min-confidence 0.9

    An adapter with a head gives a label or a score. " ||| " parts a pair of texts, or a prompt and the answer to score.

    \b
      llmctl generate -a out/classifier -i tickets.xlsx --min-confidence 0.9
      llmctl generate -a out/reward "What is 2 + 2? ||| It is 4."
    """
    encoding = canonical_encoding(encoding)
    if prompt is not None or not input_file:
        _refuse_batch_flags(context)
        input_file = None  # A variable may have named one.
    if image_files and (input_file or raw):
        message = "--image goes with one PROMPT, through the chat template."
        raise UsageError(message, "Leave out --raw." if raw else 'In a file, give the rows an "images" key.')
    reporter = ConsoleReporter()
    form = read_form(schema_file, choices, reporter)
    temperature = flagged_temperature(context)

    if input_file:
        from llmctl.api.generate_batch import open_batch
        from llmctl.cli.batch_view import batch_stdout, run_with_progress

        with open_batch(
            settings,
            reporter,
            input=input_file,
            output=output_file,
            stdout=batch_stdout(),
            table=table,
            overwrite=overwrite,
            chosen=Chosen(prompt_field, reference_field),
            encoding=encoding,
            raw=raw,
            form=form,
            temperature=temperature,
            min_confidence=min_confidence,
        ) as batch:
            run_with_progress(batch, overwrite, reporter)
        if batch.tally.failed:
            raise typer.Exit(1)
        return

    if image_files and names_image(prompt) and os.path.isfile(prompt or ""):
        raise UsageError(f"{prompt} is an image, and not a prompt.", REPEAT_IMAGE)
    text = _read_prompt(prompt, raw, encoding, reporter)
    with answering(
        settings, reporter, prompt=text, images=image_files or (), raw=raw, form=form, temperature=temperature
    ) as (stream, context_tokens):
        finish = _print_as_json(stream) if as_json else _print_as_it_comes(stream)
    if finish.probabilities and not as_json:
        reporter.note(likeliest(finish.probabilities))
    if warning := finish_warning(finish, context_tokens):
        reporter.warn(warning)


def _refuse_batch_flags(context: typer.Context) -> None:
    """Raises if a single prompt comes with a flag that only a batch takes.

    The environment variables of those flags are let through, since they may have been set for a later batch.
    """

    def is_on_command_line(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    if is_on_command_line("input_file"):
        raise UsageError("Give a PROMPT or --input, not both.")
    for name, flag in _BATCH_FLAGS.items():
        if is_on_command_line(name):
            raise UsageError(f"{flag} is for a batch.", "Name the file of prompts with --input.")


def _read_prompt(argument: str | None, raw: bool, encoding: str | None, reporter: Reporter) -> str:
    """Returns the prompt: the argument itself, or stdin if the argument is missing or "-"."""
    fix = "Give one as an argument, pipe it in, or name a file with --input."
    if argument is None and sys.stdin.isatty():
        raise UsageError("There is no prompt.", fix)
    if argument is None or argument == "-":
        text = _read_stdin(encoding, reporter)
        prompt = text.removesuffix("\n") if raw else text.rstrip("\n")
    else:
        prompt = argument
        if advice := _advice_for_path(prompt):
            reporter.warn(f"{prompt} is taken as the prompt itself. {advice} {prompt}.")
    if not prompt.strip():
        raise UsageError("The prompt is empty.", fix)
    return prompt


def _advice_for_path(prompt: str) -> str | None:
    """Returns the flag that was probably meant, as the start of a sentence, if the prompt names a file or a folder.

    A plain word such as "docs" may well be a prompt, so a folder of that name counts only if it holds rows or a run.
    """
    if len(prompt) > _LONGEST_PATH or not os.path.exists(prompt):
        return None
    if os.path.isfile(prompt):
        if names_image(prompt):
            return "To ask about it, pass a prompt and --image"
        return "To answer the file's rows, pass -i" if prompt.lower().endswith(_ROW_FILES) else None
    folder = Path(prompt)
    if os.path.isfile(folder / "dataset_dict.json") or shards_of(folder):
        return "To answer the data set's rows, pass -i"
    from llmctl.adapters.find import runs_under

    if "/" in prompt or os.sep in prompt or any(runs_under(folder, depth=2)):
        return "To load an adapter from that folder, pass -a"
    return None


def _read_stdin(encoding: str | None, reporter: Reporter) -> str:
    data = sys.stdin.buffer.read(limits.ROW_CHARS + 1)
    if len(data) > limits.ROW_CHARS:
        raise LlmctlError(f"The prompt is larger than {limits.ROW_CHARS // limits.MIB} MiB.", "For a batch, pass -i -.")
    return decode(data, "The prompt on stdin", reporter.warn, encoding)


def _print_as_json(stream: Stream) -> Finish:
    generation = stream.result()
    print_json(generation.to_json(), indent=None)
    return generation.finish


def _print_as_it_comes(stream: Stream) -> Finish:
    """Prints the answer on stdout and its reasoning on stderr, and returns how it ended. A pipe gets the exact text."""
    clean = safe if sys.stdout.isatty() else str
    is_mid_line = False
    was_reasoning = False
    try:
        for event in stream:
            if was_reasoning and not isinstance(event, Reasoning):
                err.print()
            was_reasoning = isinstance(event, Reasoning)
            if isinstance(event, Reasoning):
                err.print(event.text, style="dim", end="", soft_wrap=True)
            elif isinstance(event, Text) and event.text:
                print(clean(event.text), end="", flush=True)
                is_mid_line = not event.text.endswith("\n")
            elif isinstance(event, ToolCall):
                if is_mid_line:
                    print()
                print_json(event.to_json(), indent=None)
                is_mid_line = False
            elif isinstance(event, Finish):
                finish = event
    finally:
        if is_mid_line:
            print(flush=True)
    return finish
