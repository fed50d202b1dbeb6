"""A batch's origin: the input, options, images and engine that its lines were made from.

The origin is kept in a `.resume` file beside the output. A run adds to earlier lines only if it has the same origin.
"""

import hashlib
import json

from llmctl.batch.output import Output, cannot_resume
from llmctl.batch.survey import Survey
from llmctl.core.errors import LlmctlError
from llmctl.core.request import Form, Json
from llmctl.data.examples import ReadingVersion
from llmctl.data.input_file import InputFile
from llmctl.engine.base import Engine, EngineInfo
from llmctl.engine.batch_fingerprint import batch_fingerprint
from llmctl.fingerprint.batch import can_resume

_DIFFERENCES = {
    "input": "another input file",
    "options": "other options",
    "engine": "another model or other settings",
    "images": "other images",
}


class Origin:
    """This run's origin. Each check raises LlmctlError, with the code "cannot_resume", if the output has another."""

    def __init__(self, source: InputFile, raw: bool, form: Form, survey: Survey) -> None:
        self._source = source
        self._raw = raw
        self._form = form
        self._survey = survey
        self._rows: Json = {"input": source.digest(), "options": self._options_digest(survey.reading)}
        if survey.images_digest:
            self._rows["images"] = survey.images_digest

    def check_rows(self, output: Output) -> None:
        """Checks that the output's lines answer the same requests. This needs no model."""
        if not output.resumes:
            return
        stored = output.stored_origin()
        if stored.get("input") != self._rows["input"]:
            raise _differs(output, "input")
        if stored.get("options") != self._rows["options"]:
            raise self._earlier_reading_error(output, stored) or _differs(output, "options")
        if stored.get("images") not in (self._survey.images_digest, None):
            raise _differs(output, "images")

    def check_engine(self, output: Output, engine: Engine) -> None:
        """Checks that the output's lines came from an engine that answers as this one does."""
        begun = output.begun(self._survey.demands)
        if begun and not can_resume(begun, engine.info, engine.old_fingerprints):
            raise _differs(output, "engine")

    def to_json(self, info: EngineInfo) -> Json:
        """Returns the origin to store. It includes what a later run needs in order to load the model alike."""
        facts = {name: model.facts for name, model in info.models.items() if model.facts is not None}
        origin = self._rows | {"runner": info.runner, "dtype": info.dtype, "facts": facts}
        if info.quant and str(info.device).startswith("cuda"):
            origin["quant"] = info.quant  # On a card, it may have been chosen by the memory that was free.
        origin["engine"] = batch_fingerprint(info, self._survey.demands)
        return origin

    def _options_digest(self, reading: ReadingVersion) -> str:
        """Returns a digest of what decides the rows' requests. An option that is not set leaves it unchanged."""
        options = {
            "raw": self._raw,
            "prompt_field": self._source.chosen.prompt,
            "schema": self._form.schema,
            "reference_field": self._source.chosen.reference,
            "choices": self._form.choices,
            "corrected": True if reading == ReadingVersion.SECOND else int(reading),  # As stored files spell it.
            "encoding": self._source.encoding,
        }
        given = {key: value for key, value in options.items() if value}
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()

    def _earlier_reading_error(self, output: Output, stored: Json) -> LlmctlError | None:
        """Returns an error if the options differ only because an earlier release read these rows in another way."""
        earlier = [self._options_digest(reading) for reading in ReadingVersion if reading < self._survey.reading]
        if stored.get("options") not in earlier:
            return None
        message = (
            f"{output.path} was begun by an earlier llmctl, which made other prompts or settings of these rows, "
            "so this run cannot add to it."
        )
        return cannot_resume(message, "other_reading")


def _differs(output: Output, part: str) -> LlmctlError:
    message = f"{output.path} was written with {_DIFFERENCES[part]}, so this run cannot add to it."
    return cannot_resume(message, f"other_{part}")
