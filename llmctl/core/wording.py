"""Sizes, counts and lists as messages give them."""

from collections.abc import Iterable


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 GB"."""
    for unit, step in (("GB", 1e9), ("MB", 1e6)):
        if size >= step:
            return f"{size / step:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def some(names: Iterable[str]) -> str:
    """Lists the first three names, and counts the rest, as in "a, b, c and 4 more"."""
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def on_one_line(text: str, most_chars: int) -> str:
    """Returns the start of a text on one line, with an ellipsis if the rest is left off."""
    line = " ".join(text.split())
    return line if len(line) <= most_chars else f"{line[:most_chars]}…"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 row" or "1,200 rows"."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def likeliest(probabilities: dict[str, float]) -> str:
    """Lists labels or choices with their probabilities, the likeliest first."""
    likeliest_first = sorted(probabilities.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{label} {probability:.1%}" for label, probability in likeliest_first)
