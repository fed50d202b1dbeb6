"""The private side of a load: where its settings came from, and what the command wants the model for."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from llmctl.settings import Settings
from llmctl.settings.begun import Begun


@dataclass(frozen=True, kw_only=True)
class LoadIntent:
    """What llmctl knows about a load beyond the user's options. No flag, variable or file sets these fields."""

    # Where the settings came from.
    origin: str | None = None  # The variable or file that named the adapters or the model, if no flag did.
    model_name: str | None = None  # The name that a settings file gives the model.
    found: Literal["adapter", "model", "starter"] | None = None  # What a search found, if nothing was named.
    given_options: tuple[str, ...] | None = None  # Those that flags or variables set, which overrule any file.

    # What the model is loaded for.
    allows_starter: bool = False  # With nothing named and no run here, the starter model may answer.
    comparing: bool = False  # Results are set against the base's, so which model is the base must not be guessed.
    serving: bool = False  # Requests of several clients will share the engine.
    exporting: bool = False  # The weights are written out, so this machine's memory must not quantise the experts.
    one_user: bool = False  # One person is chatting, so few requests run at once.
    needs_images: bool = (
        False  # Every prompt will have an image, so a model that reads none is refused before it loads.
    )
    begun: Begun | None = None  # How a batch that now resumes was begun.
    compared_strengths: tuple[float, ...] = ()  # Those of `compare --strengths`.
    adapter_strengths: dict[str, float] = field(default_factory=dict)  # By adapter's name, in place of --strength.

    @property
    def follows_batch(self) -> bool:
        """Whether the plan must keep to how a resuming batch began, and find out nothing new about training."""
        return bool(self.begun and self.begun.is_followed)

    @property
    def followed_facts(self) -> dict[str, Any]:
        """The facts of training that a resuming batch began with, by adapter. Empty unless the plan follows one."""
        if not self.begun or not self.begun.is_followed:
            return {}
        return self.begun.facts or {}

    @property
    def follows_release(self) -> bool:
        """Whether to plan as 0.1.0 did, for a batch that it began. That release kept no facts of training."""
        return bool(self.begun and self.begun.is_followed and self.begun.is_from_0_1)


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    """The user's options together with the intent of a load. Code that needs only the options takes `Settings`."""

    intent: LoadIntent = field(default_factory=LoadIntent, compare=False, repr=False)

    def __post_init__(self) -> None:
        """Checks nothing. Each value was checked where it came in, by code that can name its flag or its file."""


def at_full_strength(settings: Settings) -> LoadSettings:
    """Returns the settings with no adapter scaled, for a load that must show how the adapters were trained."""
    return with_intent(replace(settings, strength=1), adapter_strengths={})


def with_intent(settings: Settings, **changes: Any) -> LoadSettings:
    """Returns the settings with these fields of their intent changed. Plain `Settings` get the default intent."""
    intent = settings.intent if isinstance(settings, LoadSettings) else LoadIntent()
    options = {option.name: getattr(settings, option.name) for option in fields(Settings)}
    return LoadSettings(**options, intent=replace(intent, **changes))
