"""Two filters over text that arrives in pieces. Neither's result depends on where the pieces were cut."""

from collections.abc import Iterable


class Finder:
    """Passes text on until one of some strings appears, holding back whatever may be the start of one."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = tuple(needles)
        self._first_characters = {needle[0] for needle in self._needles}
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that is now safe to pass on, the string that was found if any, and the text after it."""
        text = self.held + text
        self.held = ""
        if self._first_characters.isdisjoint(text):
            return text, None, ""
        # The string that ends first wins, as it would if the text came one character at a time.
        matches = [(start + len(needle), start) for needle in self._needles if (start := text.find(needle)) >= 0]
        if matches:
            end, start = min(matches)
            return text[:start], text[start:end], text[end:]
        start = min(_partial_start(text, needle) for needle in self._needles)
        self.held = text[start:]
        return text[:start], None, ""


def _partial_start(text: str, needle: str) -> int:
    """Returns the index of the longest end of `text` that is a start of `needle`; the text's length if none is."""
    start = text.find(needle[0], max(0, len(text) - len(needle) + 1))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return len(text) if start < 0 else start


class Trimmer:
    """Holds whitespace back until text follows it; with `left`, also drops what comes before any text."""

    def __init__(self, left: bool = True) -> None:
        self._trims_start = left
        self.held = ""

    def feed(self, text: str) -> str:
        """Returns the text that is now safe to pass on."""
        if self._trims_start:
            text = text.lstrip()
            self._trims_start = not text
        body = text.rstrip()
        if not body:
            self.held += text
            return ""
        ready = self.held + body
        self.held = text[len(body) :]
        return ready
