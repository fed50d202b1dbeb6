"""Facts of training with how each is known, and the setup that a model runs with."""

from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")
U = TypeVar("U")
# recorded: the trainer's files or script say so.  given: the user says so.
# verified: the trainer's own log was reproduced with it.  guessed: it is only the likeliest.
Status = Literal["recorded", "given", "verified", "guessed"]
SAVED_RECORD = "llmctl.json"

_SYSTEM_CHARS_SHOWN = 40
_PREPOSITIONS = {"guessed": "from", "verified": "by"}
_PRECISION_DETAILS = ("expert_quant", "mlx_bits")  # Fields of Setup that its JSON has only where they are set.
_PART_NAMES = {"precision": "precision", "template": "template", "system": "system prompt", "strength": "strength"}
_PART_NAMES |= {"head": "head"}
PLAIN_TEXT = "none"  # The template of a head that reads its text with none.


@dataclass(frozen=True)
class Fact(Generic[T]):
    """Something that is known of an adapter's training, and how it is known."""

    value: T
    status: Status
    source: str  # A file, a flag, or whatever else it was learned from.
    saved: bool = False  # It comes by way of llmctl.json.

    def of(self, value: U) -> "Fact[U]":
        """Returns another value that is known in the same way."""
        return Fact(value, self.status, self.source, self.saved)

    @property
    def is_guess(self) -> bool:
        return self.status == "guessed"

    @property
    def is_from_option(self) -> bool:
        """Whether its source is a flag, such as --template, and not a file."""
        return self.source.startswith("--")

    @property
    def reason(self) -> str:
        """Says where the fact is from, as in "recorded in args.json"."""
        preposition = "with" if self.is_from_option else _PREPOSITIONS.get(self.status, "in")
        origin = f"{self.status} {preposition} {self.source}"
        return f"{origin}, kept in {SAVED_RECORD}" if self.saved else origin


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The precision and prompt that a model runs with, and how sure it is that training used the same.

    Whatever shows a result takes its words from here, so that a guess is called a guess everywhere.
    """

    precision: Fact[str]  # "nf4", "fp4", "int8" or "none".
    template: Fact[str]  # A built-in format's name, a file's path, or "adapter" or "base" for their own.
    system: Fact[str | None]  # None leaves it to the template.
    strength: Fact[float] | None = None  # What the adapter's update is multiplied by. None if it is not scaled.
    head: Fact[str] | None = None  # As in "a reward model". None for a model that writes.
    overruled: tuple[str, ...] = ()  # The parts that are known to have been different in training.
    expert_quant: str = "none"  # Of a mixture's experts: "nf4" or "none". It counts as part of the precision.
    mlx_bits: int | None = None  # If MLX quantised the base. Its values are expanded, so the precision may be "none".

    def parts(self) -> dict[str, Fact[Any]]:
        """Returns the precision, template and system prompt, by those names, and any strength and head."""
        parts: dict[str, Fact[Any]] = {"precision": self.precision, "template": self.template, "system": self.system}
        return parts | {name: fact for name, fact in (("strength", self.strength), ("head", self.head)) if fact}

    def at_strength(self, strength: float, source: str = "--strength") -> "Setup":
        """Returns an unscaled adapter's setup with a strength. At any but 1, it is no longer as trained."""
        if strength == 1:
            return self
        return replace(self, strength=Fact(float(strength), "given", source), overruled=(*self.overruled, "strength"))

    @property
    def reads_plain_text(self) -> bool:
        """Whether it is a head with no template, and so with no system prompt."""
        return self.head is not None and self.template.value == PLAIN_TEXT

    @property
    def guesses(self) -> list[str]:
        """Names the parts that are only guessed."""
        return [name for name, fact in self.parts().items() if fact.is_guess]

    @property
    def is_as_trained(self) -> bool:
        return not self.guesses and not self.overruled

    @property
    def caveat(self) -> str | None:
        """Says why the setup cannot be called "as trained", as in "the precision is a guess". None if it can."""
        clauses = []
        if self.guesses:
            clauses.append(f"{self._listed(self.guesses)} {'is a guess' if len(self.guesses) == 1 else 'are guesses'}")
        if self.overruled:
            clauses.append(
                f"{self._listed(self.overruled)} {'is' if len(self.overruled) == 1 else 'are'} not as trained"
            )
        return ", and ".join(clauses) or None

    def _listed(self, parts: list[str] | tuple[str, ...]) -> str:
        """Names parts of the setup for a sentence, as in "the precision and system prompt"."""
        names = _PART_NAMES | {"template": "input"} if self.reads_plain_text else _PART_NAMES
        *others, last = (names[part] for part in parts)
        return f"the {', '.join(others)} and {last}" if others else f"the {last}"

    def with_given(self, part: str, value: str | None, source: str) -> "Setup":
        """Returns the setup with one part, such as "system", replaced by a value that the user gave in `source`.

        The part counts as overruled if that replaces a value which was known, and not just guessed.
        """
        own = self.parts()[part]
        if own.value == value and not own.is_guess:
            return self
        is_against_training = not own.is_guess and part not in self.overruled
        overruled = (*self.overruled, part) if is_against_training else self.overruled
        given: dict[str, Any] = {part: Fact(value, "given", source)}
        return replace(self, **given, overruled=overruled)

    def describe(self, part: str) -> str:
        """Puts one part's value into words, as in "NF4" or "the adapter's template"."""
        if part == "precision":
            words = "unquantised" if self.precision.value == "none" else self.precision.value.upper()
            if self.mlx_bits and self.precision.value == "none":
                words = f"MLX's {self.mlx_bits}-bit weights"
            return words if self.expert_quant == "none" else f"{words} with {self.expert_quant.upper()} experts"
        if part == "head":
            return str(self.parts()[part].value)
        if part == "template":
            name = self.template.value
            if self.reads_plain_text:
                return "plain text"
            return f"the {name}'s template" if name in ("adapter", "base") else f"the template {name}"
        if part == "strength":
            return f"strength {self.parts()[part].value:g}"
        if self.system.value is None:
            return "no system prompt of its own"
        text = " ".join(self.system.value.split())
        if len(text) > _SYSTEM_CHARS_SHOWN:
            text = text[:_SYSTEM_CHARS_SHOWN] + "…"
        return f'the system prompt "{text}"'

    def summary(self) -> str:
        """Names all the parts in one line, and marks those that are guessed, verified or not as trained."""
        parts = [part for part in self.parts() if part != "system" or not self.reads_plain_text]
        return ", ".join(self.describe(part) + self._mark(part) for part in parts)

    def _mark(self, part: str) -> str:
        """Returns the remark to put after a part in the summary, such as " (a guess)", or nothing."""
        if part in self.overruled:
            return " (not as trained)"
        return {"guessed": " (a guess)", "verified": " (verified)"}.get(self.parts()[part].status, "")

    def to_json(self) -> dict[str, Any]:
        parts = {
            name: {"value": fact.value, "status": fact.status, "source": fact.source}
            for name, fact in self.parts().items()
        }
        details = {name: value for name in _PRECISION_DETAILS if (value := getattr(self, name)) != getattr(Setup, name)}
        return {**parts, **details, "overruled": list(self.overruled), "as_trained": self.is_as_trained}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Setup":
        parts: dict[str, Any] = {name: Fact(**values[name]) for name in _PART_NAMES if name in values}
        details = {name: values[name] for name in _PRECISION_DETAILS if name in values}
        return cls(**(parts | details), overruled=tuple(values["overruled"]))
