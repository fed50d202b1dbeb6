"""Writes Ollama's Modelfile, and the same sampling as metadata for llama.cpp.

Both programs' defaults differ from ours.
"""

from llmctl.core.request import Sampling
from llmctl.export.gguf.go.template import GoTemplate
from llmctl.export.gguf.kinds import Metadata

_METADATA_NAMES = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}  # Where llama.cpp's name is not Ollama's.


def sampling_metadata(sampling: Sampling) -> Metadata:
    return {
        f"general.sampling.{_METADATA_NAMES.get(name, name)}": value for name, value in _parameters(sampling).items()
    }


def _parameters(sampling: Sampling) -> dict[str, float]:
    return {
        "temperature": float(sampling.temperature or 0),
        "top_p": float(1 if sampling.top_p is None else sampling.top_p),
        "top_k": max(sampling.top_k or 0, 0),
        "min_p": float(sampling.min_p or 0),
        "repeat_penalty": float(sampling.repetition_penalty or 1),
    }


def modelfile(
    files: list[str],
    description: str,
    template: GoTemplate,
    system: str | None,
    sampling: Sampling,
    stops: list[str],
    context: int,
) -> str:
    """Returns a Modelfile's text. `files` names the model's file, and then the tower's if Ollama is to have it.

    The template holds the system prompt too, so a prompt that `can_quote` refuses is only left out of SYSTEM.
    """
    lines = [f"# {description}", *(f"FROM {quoted('./' + file)}" for file in files)]
    lines.append(f'TEMPLATE """{template.source}"""')
    if template.renderer:
        lines.append(f"RENDERER {template.renderer}")
    if template.parser:
        lines.append(f"PARSER {template.parser}")
    if system and can_quote(system):
        lines.append(f"SYSTEM {quoted(system)}")
    lines += [f"PARAMETER {name} {value}" for name, value in _ollama_parameters(sampling, context).items()]
    lines += [f"PARAMETER stop {quoted(stop)}" for stop in stops if can_quote(stop)]
    return "\n".join(lines) + "\n"


def _ollama_parameters(sampling: Sampling, context: int) -> dict[str, float]:
    values = _parameters(sampling) | {"num_ctx": context}
    if values["temperature"] == 0:
        values["top_k"] = 1  # Ollama's /v1 routes put a temperature of 1 in place of the Modelfile's.
    if values["repeat_penalty"] != 1:
        values["repeat_last_n"] = context  # llmctl looks at the whole text.
    if sampling.max_tokens is not None:
        values["num_predict"] = sampling.max_tokens
    if sampling.seed is not None:
        values["seed"] = sampling.seed
    return values


def can_quote(text: str) -> bool:
    """Returns whether a Modelfile can hold a text.

    It has no escapes, and its parser drops what is not printable, such as an ideographic space.
    """
    return '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)


def quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
