"""Makes text that a user or a model wrote safe to show in a terminal."""

import re

# Control characters but tab and newline, overrides of the writing direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
_CONTROL_PICTURES = 0x2400  # From here, Unicode has a symbol for each ASCII control character.


def safe(text: str) -> str:
    """Returns `text` with everything that a terminal would obey made visible: ESC becomes ␛."""
    return _UNSAFE.sub(_visible_form, text.replace("\r\n", "\n"))


def _visible_form(match: re.Match[str]) -> str:
    character = match[0]
    return chr(_CONTROL_PICTURES + ord(character)) if character < " " else "\ufffd"
