"""Words what export and merge wrote a model with, and what their check found, as labelled lines."""

from llmctl.core.display import Line
from llmctl.core.facts import Setup
from llmctl.core.request import UNSHAPED, Sampling

_LABELS = {"precision": "Precision", "template": "Template", "system": "System", "strength": "Strength"}
_LABELS |= {"head": "Head"}


def setup_lines(setup: Setup, sampling: Sampling) -> list[Line]:
    """Returns lines that say what the model was written with, and how each part is known."""
    from llmctl.export.provenance import caution  # Late, since --help imports this module.

    lines: list[Line] = [(_LABELS[part], setup.describe(part), fact.reason) for part, fact in setup.parts().items()]
    if setup.reads_plain_text:
        lines = [("Input" if name == "Template" else name, text, why) for name, text, why in lines if name != "System"]
    if not setup.head:
        lines.append(("Sampling", _sampling_text(sampling), None))
    lines.append(("Setup", "as trained" if setup.is_as_trained else caution(setup), None))
    return lines


def _sampling_text(sampling: Sampling) -> str:
    """Names the temperature, and each other setting that has an effect at that temperature."""
    is_greedy = not sampling.temperature
    parts = ["greedy" if is_greedy else f"temperature {sampling.temperature}"]
    for name in ["repetition_penalty"] if is_greedy else ["top_p", "top_k", "min_p", "repetition_penalty"]:
        value = getattr(sampling, name)
        if value not in (None, getattr(UNSHAPED, name)):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def check_lines(setup: Setup, kl: float | None, unchanged: float | None, source: str | None, rows: int) -> list[Line]:
    """Returns lines with the check's figures, and with what they are measured against."""
    if kl is None or unchanged is None:
        return [("Check", "not run", None)]
    reference = "the trained model" if setup.is_as_trained else "the unmerged model with the setup above"
    return [
        ("KL", f"{kl:.4f} nats a token from {reference}", f"on {source}"),
        ("Unchanged", f"{round(unchanged * rows)} of {rows} greedy answers", "by the written weights"),
    ]
