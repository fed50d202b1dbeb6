"""Ollama's Modelfile, and the same defaults as llama.cpp's metadata. Neither program's own are ours."""

from llmctl.export.gguf.kinds import Metadata
from llmctl.request import Sampling


def sampling_metadata(sampling: Sampling) -> Metadata:
    values = _parameters(sampling)
    names = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
    names["repeat_penalty"] = "penalty_repeat"
    return {f"general.sampling.{name}": values[key] for key, name in names.items()}


def _parameters(sampling: Sampling) -> dict[str, float]:
    return {
        "temperature": float(sampling.temperature or 0),
        "top_p": float(1 if sampling.top_p is None else sampling.top_p),
        "top_k": max(sampling.top_k or 0, 0),
        "min_p": float(sampling.min_p or 0),
        "repeat_penalty": float(sampling.repetition_penalty or 1),
    }


def modelfile(file: str, template: str, system: str | None, sampling: Sampling, stops: list[str], context: int) -> str:
    """The template holds the system prompt too, so one that `can_quote` refuses is only left out of SYSTEM."""
    values = _parameters(sampling) | {"num_ctx": context}
    values |= {"repeat_last_n": context} if values["repeat_penalty"] != 1 else {}  # llmctl looks at the whole text.
    values |= {
        name: own for name, own in (("num_predict", sampling.max_tokens), ("seed", sampling.seed)) if own is not None
    }
    lines = [f"FROM {_quoted('./' + file)}", f'TEMPLATE """{template}"""']
    lines += [f"SYSTEM {_quoted(system)}"] if system and can_quote(system) else []
    lines += [f"PARAMETER {name} {value}" for name, value in values.items()]
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops if can_quote(stop)]
    return "\n".join(lines) + "\n"


def can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what is not printable, such as an ideographic space."""
    return '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
