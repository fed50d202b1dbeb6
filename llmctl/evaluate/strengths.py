"""`compare --strengths`: runs each adapter at several strengths, as models named NAME@X."""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.core import limits
from llmctl.core.errors import UsageError, raise_errors
from llmctl.core.facts import Setup
from llmctl.core.request import BASE
from llmctl.evaluate.load_groups import LoadGroups, ScaledModel
from llmctl.settings import check_strength
from llmctl.settings.intent import LoadSettings, with_intent

_FLAG = "--strengths"


def with_strengths(settings: LoadSettings, given: str | float | Sequence[float] | None) -> LoadSettings:
    """Returns the settings with the strengths to compare, which are a list, or numbers with commas between them."""
    if given is None:
        return settings
    if settings.url:
        message = f"{_FLAG} cannot apply with --url: the server has loaded its adapters already."
        raise UsageError(message, "Compare on the machine that has the adapter, or through --ssh.")
    given_options = settings.intent.given_options
    if settings.strength != 1 and (given_options is None or "strength" in given_options):
        raise UsageError(f"Give --strength or {_FLAG}, not both.")
    return with_intent(settings, compared_strengths=_parse_strengths(given))


def _parse_strengths(given: str | float | Sequence[float]) -> tuple[float, ...]:
    """Returns the distinct strengths in the order given. Raises UsageError if there is none, or if one is not valid."""
    example = f"As in {_FLAG} 0.4,0.6,0.8,1."
    if isinstance(given, str):
        try:
            strengths = [float(cell) for cell in given.replace("，", ",").split(",") if cell.strip()]
        except ValueError:
            raise UsageError(f"{_FLAG} cannot be {given!r:.60}: it takes numbers and commas.", example) from None
    else:
        strengths = [given] if isinstance(given, int | float) else list(given)
    if not strengths:
        raise UsageError(f"{_FLAG} is empty.", example)
    for strength in strengths:
        check_strength(strength, _FLAG)
    # Strengths that would get the same name count as one.
    return tuple(dict.fromkeys(float(f"{strength:g}") for strength in strengths))


def check_scalable(settings: LoadSettings, groups: LoadGroups) -> None:
    """Raises before any work if there is no adapter, or if one cannot be run at the strengths to compare."""
    from llmctl.adapters.strength import NOT_SCALABLE
    from llmctl.planning.planner import make_plan

    if not groups.order:
        raise UsageError(f"{_FLAG} scales an adapter, and there is none.", "Name one with --adapter.")
    strength = next((strength for strength in settings.intent.compared_strengths if strength != 1), 1)
    plan = make_plan(replace(groups.settings_for(settings, groups.order), strength=strength))
    raise_errors(problem for problem in plan.problems if problem.code == NOT_SCALABLE)


def at_strengths(groups: LoadGroups, strengths: Sequence[float]) -> LoadGroups:
    """Returns the groups with each adapter replaced by one model for each strength."""
    scaled = {
        _name_at(adapter, strength): ScaledModel(adapter=adapter, strength=strength)
        for adapter in groups.order
        for strength in strengths
    }
    setups = {BASE: groups.setups[BASE]}
    for name, model in scaled.items():
        setup = Setup.from_json(groups.setups[model["adapter"]])
        setups[name] = setup.at_strength(model["strength"], _FLAG).to_json()

    loads = []
    for load in groups.loads:
        names = [_name_at(adapter, strength) for adapter in load for strength in strengths]
        loads += _split_into_loads(names, len(strengths))
    duplicates = {}
    steps = {}
    for strength in strengths:
        for duplicate, original in groups.duplicates.items():
            duplicates[_name_at(duplicate, strength)] = _name_at(original, strength)
        for run, run_steps in groups.steps.items():
            steps[_name_at(run, strength)] = {_name_at(name, strength): step for name, step in run_steps.items()}
    return replace(
        groups,
        order=list(scaled),
        loads=loads,
        duplicates=duplicates,
        setups=setups,
        steps=steps,
        paths={name: groups.paths[model["adapter"]] for name, model in scaled.items()},
        trained_with={name: groups.trained_with[model["adapter"]] for name, model in scaled.items()},
        scaled=scaled,
    )


def _name_at(name: str, strength: float) -> str:
    return f"{name}@{strength:g}"


def _split_into_loads(names: list[str], strength_count: int) -> list[list[str]]:
    """Splits models into loads, so that one adapter's strengths run in one batch unless there are very many."""
    most = min(max(strength_count, limits.COMPARED_AT_ONCE), limits.STRENGTHS_AT_ONCE)
    return [names[start : start + most] for start in range(0, len(names), most)] or [[]]
