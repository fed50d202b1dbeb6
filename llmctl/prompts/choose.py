"""Chooses the tokenizer, template, system prompt and stops that an adapter was trained with, each with its reason."""

from pathlib import Path
from typing import Any

from llmctl.adapters.scripts import is_script
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import TrainingRecord
from llmctl.prompts import jinja
from llmctl.prompts.choose_template import TemplateChoice, TemplateChooser
from llmctl.prompts.files import TokenizerFiles, read_folder
from llmctl.prompts.formats.catalog import table_of
from llmctl.prompts.spec import PromptSpec
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings

_UNKNOWN_EOS = "<eos?>"


def choose_prompt(
    settings: LoadSettings, adapter_folder: Path | None, base_folder: Path | None, record: TrainingRecord | None = None
) -> tuple[PromptSpec, dict[str, str], list[Problem]]:
    """Returns a model's PromptSpec, the reasons for its "tokenizer", "template", "system" and "stops", and problems.

    `base_folder` holds the base's tokenizer, and is None while the base is out of reach.
    """
    record = record or TrainingRecord()
    problems: list[Problem] = []
    # The owners of tokenizer files, in the order in which their tokenizers are preferred.
    folders = {"--tokenizer": _given_tokenizer(settings, problems), "adapter": adapter_folder, "base": base_folder}
    files_by_owner = {owner: _read_files(folder, problems) for owner, folder in folders.items()}
    tokenizer, tokenizer_reason = _choose_tokenizer(files_by_owner, problems)
    # EOS may be known only once the tokenizer is built, and it stops generation in any case.
    variables: dict[str, Any] = {"bos_token": "<bos?>", "eos_token": _UNKNOWN_EOS}
    for files in (files_by_owner["base"], files_by_owner["adapter"], tokenizer):
        variables |= files.special_tokens
    choice = TemplateChooser(settings, files_by_owner, record, variables, problems).choose()
    system, system_reason = _choose_system(settings, record, choice)
    stops = _stop_tokens(choice, files_by_owner, record, variables)
    stop_ids = tuple(dict.fromkeys(token for files in files_by_owner.values() for token in files.stop_ids))
    spec = PromptSpec(
        tokenizer=tokenizer.folder,
        template_name=choice.name,
        template=choice.source,
        template_args=choice.arguments,
        system=system,
        strip_system=settings.strip_system,
        stop_tokens=tuple(stops),
        stop_ids=stop_ids,
        fallback=choice.fallback,
        thinking=settings.think,
        whole_rows=_encoded_whole_rows(record),
        equivalent_saved_template=choice.equivalent_saved_template,
    )
    reasons = {
        "tokenizer": tokenizer_reason,
        "template": choice.reason,
        "system": system_reason,
        "stops": _describe_stops(stops, stop_ids),
    }
    return spec, reasons, problems


def _describe_stops(stops: dict[str, str], stop_ids: tuple[int, ...]) -> str:
    descriptions = [f"{token.strip()} ({reason})" for token, reason in stops.items()]
    if stop_ids:
        descriptions.append(f"id {', '.join(map(str, stop_ids))} (the model's config)")
    return "; ".join(descriptions) or "the tokenizer's EOS"


def _encoded_whole_rows(record: TrainingRecord) -> bool:
    """Returns whether training encoded each prompt together with its answer, as Axolotl and a script's format do."""
    if table_of(record.trainer_name) == "axolotl":
        return not record.template_settings.get("instruction_format")
    return bool(record.template and record.template.value.get("jinja") and is_script(Path(record.template.source)))


def _read_files(folder: Path | None, problems: list[Problem]) -> TokenizerFiles:
    try:
        return read_folder(folder)
    except LlmctlError as error:
        problems.append(Problem("error", error.code or "bad_tokenizer", error.message, error.fix))
        return TokenizerFiles()


def _given_tokenizer(settings: Settings, problems: list[Problem]) -> Path | None:
    """Returns the folder that --tokenizer names, directly or by one of its files."""
    if settings.tokenizer is None:
        return None
    path = Path(settings.tokenizer).expanduser()
    folder = path.parent if path.is_file() else path
    if not folder.is_dir():
        message = f"--tokenizer {settings.tokenizer} was not found."
        problems.append(Problem("error", "no_tokenizer", message, "Name a folder that holds tokenizer.json."))
        return None
    return folder


def _choose_tokenizer(files_by_owner: dict[str, TokenizerFiles], problems: list[Problem]) -> tuple[TokenizerFiles, str]:
    """Returns the first owner's files that have a vocabulary, and the reason. Only an adapter's folder may lack one."""
    reasons = {
        "--tokenizer": "given with --tokenizer",
        "adapter": "saved with the adapter",
        "base": "the base's own" + ("; the adapter's folder has none" if files_by_owner["adapter"].folder else ""),
    }
    for owner, files in files_by_owner.items():
        if files.has_vocabulary:
            return files, reasons[owner]
        if files.folder and owner != "adapter":
            fix = "Name a folder that holds tokenizer.json with --tokenizer."
            problems.append(Problem("error", "no_tokenizer", f"{files.folder} has no tokenizer files.", fix))
            return TokenizerFiles(), "none was found"
    return TokenizerFiles(), "unknown until the base is at hand"


def _choose_system(settings: Settings, record: TrainingRecord, choice: TemplateChoice) -> tuple[str | None, str]:
    """Returns the system prompt for requests that bring none, and the reason."""
    if settings.system is not None:
        return settings.system, "given with --system"
    if record.system and record.system.value is not None:
        return record.system.value, record.system.reason
    if choice.system:
        return choice.system, f"{record.trainer_name}'s default for {record.template_settings.get('template')}"
    return None, "none is recorded, so the template's default, if it has one"


def _stop_tokens(
    choice: TemplateChoice, files_by_owner: dict[str, TokenizerFiles], record: TrainingRecord, variables: dict[str, Any]
) -> dict[str, str]:
    """Returns the markers that end an answer, each with the first reason for it."""
    stops: dict[str, str] = {}

    def add(token: str | None, reason: str) -> None:
        if token and token != _UNKNOWN_EOS:
            stops.setdefault(token, reason)

    for token in choice.stops:
        add(token, "ends a turn in the template")
    if choice.source and not choice.stops:
        add(jinja.turn_end(choice.source, variables), "ends a turn in the template")
    if record.template:
        for token in record.template.value.get("stop_tokens", ()):
            add(token, record.template.reason)
    for owner, files in files_by_owner.items():
        add(files.special_tokens.get("eos_token"), f"the {owner.lstrip('-')}'s EOS")
    return stops
