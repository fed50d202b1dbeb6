"""llmctl export."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.cli.console import ConsoleReporter, out, print_json
from llmctl.cli.facts import Line, show_facts
from llmctl.cli.options import with_settings
from llmctl.settings import Settings
from llmctl.wording import size_text

if TYPE_CHECKING:
    from llmctl.export.gguf.export import Exported

_TYPE_HELP = "Q8_0, F16, BF16, Q5_0, Q4_0, or with llama-quantize a K-quant such as Q4_K_M."
_CHECK_HELP = "Rows to check the file on. The default is the training rows, or built-in prompts."


@with_settings
def export(
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NAME.gguf", help="The file to write.")],
    kind: Annotated[str, typer.Option("--type", metavar="TYPE", help=_TYPE_HELP)] = "Q8_0",
    check: Annotated[Path | None, typer.Option("--check", metavar="FILE", help=_CHECK_HELP)] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Only write the files.")] = False,
    ollama: Annotated[str | None, typer.Option("--ollama", metavar="NAME", help="Also add it to Ollama.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files, and Ollama's model.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Write one merged GGUF file and its Modelfile, for llama.cpp and Ollama, and check them.

    The trained prompt format, system prompt, stops and sampling go with it. The check measures how far the file is from
    the trained model, and tries it in llama-server and Ollama if they are installed.

    \b
      llmctl export -a out/my-lora -o my-model.gguf
      llmctl export -a out/my-lora -o my-model.gguf --type Q4_K_M --ollama my-model
    """
    from llmctl.export.gguf import export as gguf

    rows = check and check.expanduser()
    options = gguf.Options(type=kind, checks=not no_check, check_file=rows, ollama=ollama, overwrite=overwrite)
    result = gguf.export(settings, output.expanduser(), options, ConsoleReporter())
    if as_json:
        print_json(asdict(result))
        return
    show_facts(
        [
            ("File", result.file, f"{result.type}, {size_text(result.bytes)}"),
            ("Modelfile", result.modelfile, None),
            *_checks(result),
        ]
    )
    out.print("Run it with:")
    for command in result.commands:
        out.print(f"  {command}", soft_wrap=True)


def _checks(result: "Exported") -> list[Line]:
    if result.kl is None or result.unchanged_answers is None:
        return [("Check", "not run", None)]
    rows, trials = result.checked_rows, {trial.program: trial for trial in result.programs}
    lines: list[Line] = [
        ("KL", f"{result.kl:.4f} nats a token from the trained model", f"on {result.checked_on}"),
        ("Unchanged", f"{round(result.unchanged_answers * rows)} of {rows} greedy answers", "by the file's weights"),
    ]
    for name in ("llama-server", "ollama"):
        if not (trial := trials.get(name)):
            lines.append((name, "not tried", "it is not installed"))
        elif trial.error:
            lines.append((name, "failed", None))
        else:
            prompts = f"{trial.same_prompts} of {trial.prompts} prompts as trained"
            lines.append(
                (
                    name,
                    f"{prompts}; {trial.same_answers} of {trial.answers} answers as llmctl's",
                    "rounding flips near ties",
                )
            )
    return lines
