"""What each model of a comparison ran with: its precision, template and system prompt, and how it was asked."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmctl.core.facts import Setup
from llmctl.core.request import BASE, UNSHAPED, Json, Sampling
from llmctl.core.training import RAW_TEMPLATE
from llmctl.core.wording import counted, some
from llmctl.data.examples import Example
from llmctl.data.training import system_of
from llmctl.evaluate.answers import AskOptions
from llmctl.evaluate.load_groups import LoadGroups
from llmctl.settings import Settings

_ONLY_FOR_DRAWING = ("top_p", "top_k", "min_p", "seed")  # They change nothing in a greedy answer.


@dataclass(frozen=True)
class Conditions:
    """What the compared models ran with."""

    setups: dict[str, Setup]  # By model, where it is known.
    samplings: dict[str, Json]  # By model. Empty if nothing was generated.
    remarks: list[str]  # What else shaped the prompts or the answers.
    rows_differ: bool  # Some of the rows, and not all, set aside the template or the system prompt.

    def is_as_trained(self, model: str) -> bool:
        return model != BASE and self.setups[model].is_as_trained and not self.rows_differ

    def models_by_setup(self) -> list[list[str]]:
        """Groups the adapters that ran alike. The base comes last, by itself."""
        groups = defaultdict(list)
        for model, setup in self.setups.items():
            if model != BASE:
                groups[setup.summary(), setup.system.value].append(model)
        return [*groups.values(), [BASE]] if BASE in self.setups else list(groups.values())

    @property
    def shared_sampling(self) -> Json | None:
        """Returns the sampling settings that all the models had in common, or None if nothing was generated."""
        if not self.samplings:
            return None
        first, *others = self.samplings.values()
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}

    def setup_lines(self) -> list[str]:
        """Returns a sentence for each setup."""
        lines = []
        previous = None
        for models in self.models_by_setup():
            setup = self.setups[models[0]]
            summary = replace(setup, strength=None).summary()
            claim = ", as trained" if self.is_as_trained(models[0]) else ""
            if (summary, setup.system.value) != previous:
                text = setup.summary()
            elif models == [BASE]:
                text = "the same"
            else:
                text = f"the same, at {setup.describe('strength') if setup.strength else 'strength 1'}"
            lines.append(f"Setup of {some(models)}{claim}: {text}.")
            previous = (summary, setup.system.value)
        return lines or ["The server does not say which precision, template or system prompt it uses."]

    def asking_lines(self) -> list[str]:
        """Returns sentences on how the rows were asked and the answers chosen."""
        groups = defaultdict(list)
        for model, sampling in self.samplings.items():
            groups[_sampling_text(sampling)].append(model)
        if len(groups) == 1:
            return [f"Answers were {next(iter(groups))}.", *self.remarks]
        return [*(f"The answers of {some(models)} were {text}." for text, models in groups.items()), *self.remarks]

    def to_json(self, model: str) -> Json:
        setup = self.setups[model].to_json() if model in self.setups else None
        if setup:
            setup["as_trained"] = self.is_as_trained(model)
        return {"setup": setup, "sampling": self.samplings.get(model)}


def conditions_of(
    groups: LoadGroups,
    samplings: dict[str, Sampling],
    examples: Sequence[Example],
    ask_options: AskOptions,
    settings: Settings,
) -> Conditions:
    """Works out what the models in `samplings` ran with.

    The setups are the plan's and not the engines': a load that is told its precision would not call it a guess.
    """
    setups = {name: Setup.from_json(groups.setups[name]) for name in samplings if name in groups.setups}
    first = next((setups[name] for name in groups.order if name in setups), None)
    if first and BASE in setups:
        system = setups[BASE].system if groups.system is None else first.system
        setups[BASE] = replace(setups[BASE], precision=first.precision, system=system)

    raw_rows = sum(example.request.messages is None for example in examples)
    row_systems = [] if settings.strip_system else [text for example in examples if (text := _row_system(example))]
    remarks = _asking_remarks(examples, ask_options, settings)
    rows_differ = False
    if raw_rows == len(examples):
        remarks.append("The prompts were sent as they are, with no template.")
        if any(example.reference is not None for example in examples):  # Finished text has its template written in.
            setups = _set_by_rows(_set_by_rows(setups, "template", RAW_TEMPLATE), "system", None)
    elif len(row_systems) == len(examples) and len(set(row_systems)) == 1:
        setups = _set_by_rows(setups, "system", row_systems[0])
    else:
        usual = first.system.value if first else None
        if raw_rows:
            remarks.append(f"{counted(raw_rows, 'row')} went with no template.")
        others = sum(text != usual for text in row_systems)
        if others:
            remarks.append(f"{counted(others, 'row')} brought another system prompt, which was used.")
        rows_differ = bool(raw_rows or others)
    used = (
        {} if ask_options.loss_only else {name: _effective_sampling(sampling) for name, sampling in samplings.items()}
    )
    return Conditions(setups, used, remarks, rows_differ)


def _row_system(example: Example) -> str | None:
    system = system_of(example.request)
    return str(system) if system else None


def _set_by_rows(setups: dict[str, Setup], part: str, value: str | None) -> dict[str, Setup]:
    """Returns the setups with a part that all the rows have set for themselves."""
    changed = {model: setup.with_given(part, value, "the rows") for model, setup in setups.items()}
    if BASE in setups:  # It had no training to differ from.
        changed[BASE] = replace(changed[BASE], overruled=setups[BASE].overruled)
    return changed


def _asking_remarks(examples: Sequence[Example], ask_options: AskOptions, settings: Settings) -> list[str]:
    """Returns a sentence for each option that shaped the answers."""
    remarks = []
    if ask_options.form.choices:
        remarks.append(f"They were held to {counted(len(ask_options.form.choices), 'choice')}.")
    if ask_options.form.schema is not None:
        remarks.append("They were held to a JSON schema.")
    with_sampling = sum(bool(example.request.sampling.given()) for example in examples)
    if with_sampling and not ask_options.loss_only:
        remarks.append(f"{counted(with_sampling, 'row')} brought other sampling settings, which were used.")
    if settings.think is not None:
        remarks.append(f"Thinking was {'on' if settings.think else 'off'}.")
    if settings.strip_system:
        remarks.append("System messages were left out.")
    return remarks


def _effective_sampling(sampling: Sampling) -> Json:
    """Returns the settings that can change an answer."""
    neutral = UNSHAPED.given() | {"stop": ()}
    idle = () if sampling.temperature else _ONLY_FOR_DRAWING
    return {name: value for name, value in sampling.given().items() if name not in idle and value != neutral.get(name)}


def _sampling_text(sampling: Json) -> str:
    """Describes sampling settings, as in "greedy, at most 64 tokens long"."""
    others = dict(sampling)
    temperature = others.pop("temperature")
    parts = [f"sampled at temperature {temperature:g}" if temperature else "greedy"]
    if "max_tokens" in others:
        parts.append(f"at most {counted(others.pop('max_tokens'), 'token')} long")
    if others:
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in others.items()}
        parts.append("with " + ", ".join(f"{name} {value}" for name, value in settings.items()))
    return ", ".join(parts)
