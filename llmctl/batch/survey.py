"""What a batch learns from one pass over its rows, before any model loads."""

from contextlib import suppress
from dataclasses import dataclass, field

from llmctl.batch.questions import is_bare_question
from llmctl.core.digest import digest
from llmctl.core.errors import RequestError
from llmctl.core.request import Request
from llmctl.data.examples import Example, ReadingVersion
from llmctl.data.pictures import images_of
from llmctl.data.rows import Row
from llmctl.prompts.messages import has_images
from llmctl.settings.begun import Demands


@dataclass
class Survey:
    """What the rows that have been added ask of a model."""

    # Each way in which rows name a model: the name that is required, and the one that is only a hint.
    model_names: set[tuple[str | None, str | None]] = field(default_factory=set)
    has_tools: bool = False
    has_bare_questions: bool = False
    needs_images: bool = True  # Whether every row has an image.
    images_digest: str = ""  # Empty if no row has an image. The input's own digest does not cover files that it names.
    first_text_pair: Example | None = None
    reading: ReadingVersion = ReadingVersion.FIRST  # The earliest version that reads all the rows as today's does.

    @property
    def demands(self) -> Demands:
        return Demands(names=tuple(self.model_names), has_tools=self.has_tools, has_images=bool(self.images_digest))

    def add(self, row: Row) -> None:
        for example in row.examples:
            self.model_names.add((example.request.model, example.model_hint))
            self.has_tools |= bool(example.request.tools)
            self.has_bare_questions |= is_bare_question(example)
            self.reading = max(self.reading, example.reading)
            if example.is_text_pair and not self.first_text_pair:
                self.first_text_pair = example
            self._add_images(example.request)

    def _add_images(self, request: Request) -> None:
        if not has_images(request.messages):
            self.needs_images = False
            return
        digests = []
        with suppress(RequestError):  # An image that cannot be read fails its own row, and not the batch.
            digests = [image.digest for image in images_of(request.messages)]
        self.images_digest = digest(self.images_digest, digests)
