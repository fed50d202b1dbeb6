"""`inspect-adapter --probe`: reads training rows here, has the model's machine score them, and draws the advice."""

from dataclasses import asdict, dataclass, replace

from llmctl.api.machine import Machine
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Request
from llmctl.data.grounding import for_model
from llmctl.data.input_file import InputFile
from llmctl.evaluate.scoring import read_rows
from llmctl.evaluate.trials import PARTS, Probe
from llmctl.prompts.boxes import BoxStyle
from llmctl.settings.intent import LoadSettings


@dataclass(frozen=True)
class ProbeResult:
    """A probe's losses, and the advice that follows from them. The "parts" are the template, system and quant."""

    losses: Probe
    is_template_automatic: bool  # llmctl picks the advised template by itself, so it needs no flag.

    @property
    def is_log_reproduced(self) -> bool:
        """Whether some setup gave the validation loss that the trainer logged."""
        return bool(self.losses.log and self.losses.log.is_reproduced)

    @property
    def leaves_doubt(self) -> bool:
        """Whether nothing fits clearly, or the rows cannot decide some part."""
        return bool(self.losses.doubt or self.losses.undecided)

    def settled_parts(self) -> dict[str, str]:
        """Returns the values that the rows have settled, by part. These are what --save keeps."""
        if self.losses.doubt:
            return {}
        values = {part: getattr(self.losses.advised, part) for part in PARTS if part not in self.losses.undecided}
        return {part: value for part, value in values.items() if value is not None}

    def advised_flags(self) -> list[str]:
        """Returns the words to add to a command line, so that it runs with the settled parts."""
        parts = self.settled_parts()
        if self.is_template_automatic:
            parts.pop("template", None)
        return [word for part, value in parts.items() for word in (f"--{part}", value)]

    def to_json(self) -> Json:
        """Returns the keys that a probe adds to the adapter's report."""
        losses = self.losses
        advice = {part: getattr(losses.advised, part) for part in PARTS}
        advice |= {"too_close": losses.undecided, "doubt": losses.doubt}
        log = asdict(losses.log) | {"reproduced": self.is_log_reproduced} if losses.log else None
        return {"probe": losses.to_json(), "probe_advice": advice, "probe_log": log}


def run_probe(
    machine: Machine, settings: LoadSettings, rows: InputFile, report: Json, reporter: Reporter
) -> tuple[ProbeResult, Json]:
    """Probes the adapter with its trainer's log and the first rows of a file.

    `report` is the adapter's inspection. Returns the probe's result, and the report with what is now known.
    """
    boxes = BoxStyle.from_json(report["images"]["boxes"]) if report.get("images") else None
    losses = Probe.of(machine.probe(settings, _read_requests(rows, boxes, reporter)))
    if losses.log and losses.log.is_reproduced:
        report = report | machine.inspect(settings)  # The log has verified some guesses, so more is known now.
    advised = losses.advised
    is_unrecorded = any(problem["code"] == "template_unknown" for problem in report["problems"])
    must_be_named = is_unrecorded and advised.template != "auto"
    is_automatic = advised.planned and settings.template == "auto" and not must_be_named
    result = ProbeResult(losses, is_automatic)
    return result, report | result.to_json()


def _read_requests(source: InputFile, boxes: BoxStyle | None, reporter: Reporter) -> list[Request]:
    """Returns a scoring request for each of the file's first rows that is a chat with a text answer."""
    rows, _ = read_rows(source, reporter, limit=limits.PROBE_ROWS)
    examples = [for_model(row.examples[0], boxes) for row in rows]
    usable = [
        example for example in examples if example.answer.text and not example.answer.calls and example.request.messages
    ]
    if not usable:
        message = f"The first rows of {source.name} have no prompt with a separate answer."
        raise LlmctlError(message, "--probe needs a few of the rows that the adapter was trained on.")
    return [replace(example.request, reference=example.reference) for example in usable]
