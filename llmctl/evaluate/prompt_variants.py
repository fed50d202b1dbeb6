"""Scores rows under variants of the template and the system prompt, and picks the variants worth probing."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from llmctl.batch.window import Job
from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Request
from llmctl.core.wording import counted
from llmctl.data.training import with_system
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import Loss, average_loss, run_all, score
from llmctl.planning.probe_candidates import ProbeCandidates
from llmctl.prompts import formats

_COMMON_TEMPLATES = ("chatml", "alpaca", "markers")
_SCREEN_ROWS = 2
_FINALISTS = 3
Outcomes = list[Loss | LlmctlError]  # One for each row.


class PromptVariant(NamedTuple):
    """A template and a system prompt to try. None stands for what the plan has."""

    template: str | None = None
    system: str | None = None

    def apply(self, request: Request) -> Request:
        if self.system is not None:
            request = with_system(request, self.system)
        return replace(request, template=self.template)


class Screening:
    """Tries many prompt variants on the two shortest rows, to pick the few that are scored on all the rows."""

    def __init__(
        self, engine: Engine, requests: list[Request], search_space: ProbeCandidates, reporter: Reporter
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._search_space = search_space
        self._reporter = reporter
        self._shortest = sorted(requests, key=lambda request: len(str(request.messages)))[:_SCREEN_ROWS]
        # Variants that give the rows the same token ids would only tie, so only the first of each group is scored.
        self._by_token_ids: dict[tuple[Any, ...], list[PromptVariant]] = {}
        self._scored: dict[PromptVariant, Outcomes] = {}

    def finalists(self, planned: str) -> dict[PromptVariant, str]:
        """Returns the best variants and the usual ones, each with its template's name."""
        usual: list[str | None] = [None, *self._search_space.likely]
        if self._search_space.others:
            usual += _COMMON_TEMPLATES
        templates = [*usual, *self._search_space.others]
        systems = list(self._search_space.systems)
        # Every pair would be too many. A wrong template still lets the right system prompt stand out, and the reverse.
        self._try(PromptVariant(template) for template in templates)
        self._try(PromptVariant(template, system) for system in systems for template in usual[:2])
        self._try(PromptVariant(self._best().template, system) for system in systems)
        best_system = self._best().system
        self._try(PromptVariant(template, best_system) for template in templates)
        wanted = {
            *rank_variants(self._scored)[:_FINALISTS],
            PromptVariant(None, best_system),
            *map(PromptVariant, usual),
        }
        groups = [group for group in self._by_token_ids.values() if wanted.intersection(group)]
        return {group[0]: _template_name(group, planned) for group in groups}

    def _best(self) -> PromptVariant:
        return rank_variants(self._scored)[0]

    def _try(self, variants: Iterable[PromptVariant]) -> None:
        """Scores those of the variants whose token ids are new."""
        for variant in variants:
            token_ids = tuple(self._token_ids(variant.apply(request)) for request in self._requests)
            self._by_token_ids.setdefault(token_ids, []).append(variant)
        new = [group[0] for group in self._by_token_ids.values() if group[0] not in self._scored]
        if new:
            label = f"Trying {counted(len(new), 'format')}"
            self._scored |= score_variants(self._engine, self._shortest, new, label, self._reporter)

    def _token_ids(self, request: Request) -> tuple[int, ...] | str | None:
        """Returns the ids of a prompt and its reference. A template that refuses the request gives its name instead."""
        try:
            prompt = self._engine.render(request)
        except RequestError:
            return request.template
        return (*prompt.ids, *prompt.reference_ids)


def _template_name(equivalents: list[PromptVariant], planned: str) -> str:
    """Names the template of variants that give the same ids. A model's own takes the name of a built-in equivalent."""
    first = equivalents[0]
    if first.template:
        return first.template
    if formats.find(planned):
        return planned
    return next((other.template for other in equivalents if other.template and other.system == first.system), planned)


def rank_variants(scored: dict[PromptVariant, Outcomes]) -> list[PromptVariant]:
    """Returns the variants that could be scored, with the lowest loss first."""
    averages = common_averages(scored, SILENT)
    return sorted(averages, key=lambda variant: averages[variant].mean)


def score_variants(
    engine: Engine, requests: list[Request], variants: list[PromptVariant], label: str, reporter: Reporter
) -> dict[PromptVariant, Outcomes]:
    """Returns each variant's loss, or error, on each row."""
    jobs = [_loss_or_error(variant.apply(request)) for variant in variants for request in requests]
    results = iter(run_all(engine, jobs, label, "scores", reporter))
    return {variant: [next(results) for _ in requests] for variant in variants}


def _loss_or_error(request: Request) -> Job[Loss | LlmctlError]:
    try:
        return (yield from score(request, request.reference or ""))
    except (RequestError, GenerationError) as error:
        return error


def common_averages(outcomes: dict[Any, Outcomes], reporter: Reporter) -> dict[Any, Average]:
    """Returns each candidate's loss over the rows that all of them could score.

    A candidate that scored at most half as many rows as another is set aside first.
    """
    errors = [outcome for by_row in outcomes.values() for outcome in by_row if isinstance(outcome, LlmctlError)]
    scored = {key: sum(isinstance(outcome, Loss) for outcome in by_row) for key, by_row in outcomes.items()}
    kept = {key: by_row for key, by_row in outcomes.items() if 2 * scored[key] > max(scored.values())}
    rows = [row for row in zip(*kept.values(), strict=True) if all(isinstance(outcome, Loss) for outcome in row)]
    if not rows:
        raise LlmctlError(f"The rows could not be scored. {errors[0]}")
    if errors:
        reporter.warn(f"Some rows or formats could not be scored, and are left out. {errors[0]}")
    by_candidate = zip(*rows, strict=True)
    return {key: average_loss(losses) for key, losses in zip(kept, by_candidate, strict=True)}
