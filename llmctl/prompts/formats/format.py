"""A prompt format as the rest of llmctl uses it."""

from llmctl.prompts.formats.compiler import compile_format
from llmctl.prompts.formats.pieces import FormatPieces


class Format(FormatPieces):
    """A format's pieces, together with the chat template that they compile to."""

    @property
    def template(self) -> str:
        """Returns the format as Jinja source. Raises KeyError or ValueError for a piece with a bad slot."""
        return compile_format(self)
