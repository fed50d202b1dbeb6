"""Two filters over text that arrives in pieces. Neither's result depends on where the pieces were cut."""

from collections.abc import Iterable


class Finder:
    """Passes text on until one of some strings appears, holding back whatever may be the start of one."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = tuple(needles)
        self._firsts = {needle[0] for needle in self._needles}
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """The text that is now safe, the string found if any, and the text after it."""
        text, self.held = self.held + text, ""
        if self._firsts.isdisjoint(text):
            return text, None, ""
        # The string that ends first wins, as it would if the text came one character at a time.
        found = [(start + len(needle), start) for needle in self._needles if (start := text.find(needle)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        start = min(_partial_start(text, needle) for needle in self._needles)
        self.held = text[start:]
        return text[:start], None, ""


def _partial_start(text: str, needle: str) -> int:
    """Where the longest end of `text` that begins `needle` starts."""
    start = text.find(needle[0], max(0, len(text) - len(needle) + 1))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return len(text) if start < 0 else start


class Trimmer:
    """Holds whitespace back until text follows it; with `left`, also drops what comes before any text."""

    def __init__(self, left: bool = True) -> None:
        self._left = left
        self.held = ""

    def feed(self, text: str) -> str:
        if self._left:
            text = text.lstrip()
            self._left = not text
        body = text.rstrip()
        if not body:
            self.held += text
            return ""
        ready, self.held = self.held + body, text[len(body) :]
        return ready
