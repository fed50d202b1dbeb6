"""Writes a stand-alone Hugging Face model: the adapter merged into its base, with the prompt that it was trained on."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from llmctl import loader
from llmctl.errors import LlmctlError, UsageError
from llmctl.plan import Plan, PromptSpec
from llmctl.prompts import files, jinja
from llmctl.prompts.tokenizer import Tokenizer, load_tokenizer
from llmctl.reporter import SILENT, Reporter
from llmctl.request import BASE
from llmctl.settings import Settings

_STORED = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_PROCESSORS = ("*processor_config.json",)


def merge(settings: Settings, output: Path, reporter: Reporter = SILENT) -> None:
    """`output` must not exist. It appears whole or not at all."""
    _refuse_existing(output)
    plan = _plan(settings, reporter)
    spec = plan.prompts[plan.adapters[0].name if plan.adapters else BASE]
    assert spec.tokenizer is not None  # A plan without one has an error.
    tokenizer = load_tokenizer(spec.tokenizer, settings.trust_remote_code)
    try:
        with _draft_of(output) as draft:
            from llmctl.runners.hf.merging import save_merged

            save_merged(plan, draft, reporter)
            _copy_tokenizer(spec.tokenizer, draft)
            if not spec.fallback:
                _write(draft / "chat_template.jinja", standalone_template(spec, tokenizer))
            _write_json(draft / "generation_config.json", _generation_config(plan, spec, tokenizer, reporter))
            for file in files.matching(plan.base.folder, _PROCESSORS) if plan.base.folder else ():
                shutil.copyfile(file, draft / file.name)
    except OSError as error:
        raise LlmctlError(f"Cannot write {output}: {error.strerror or error}.", code="unwritable") from error


def _plan(settings: Settings, reporter: Reporter) -> Plan:
    """Merging needs no GPU, and keeps the precision that the base is stored in."""
    if settings.runner == "fast":
        raise UsageError("merge works through transformers and peft.", "Leave out --runner fast.")
    if len(settings.adapters) > 1:
        raise UsageError("merge takes one adapter.", "Give --adapter once.")
    device = "cpu" if settings.device == "auto" else settings.device
    dtype = "bf16" if settings.dtype == "auto" else settings.dtype
    plan = loader.plan(replace(settings, runner="transformers", device=device, dtype=dtype), reporter)
    is_sound = all(problem.severity != "error" for problem in plan.problems)
    if is_sound and not plan.adapters and not plan.base.checkpoint:
        raise UsageError("There is no adapter to merge.", "Name one with --adapter.")
    if is_sound and any("prompt_embeddings" in adapter.tensors for adapter in plan.adapters):
        message = "Prompt and prefix tuning add to the input and not to the weights, so they cannot be merged."
        raise LlmctlError(message, "Run the adapter as it is, with `llmctl serve`.", code="not_mergeable")
    plan = loader.prepare(plan, reporter)
    if settings.dtype != "auto":
        return plan
    config = plan.base.config or {}
    config = config.get("text_config", {}) | config
    stored = _STORED.get(config.get("dtype") or config.get("torch_dtype") or "", "fp32")
    return replace(plan, precision=replace(plan.precision, dtype=stored))  # type: ignore[arg-type]


def _refuse_existing(output: Path) -> None:
    if os.path.lexists(output):
        raise LlmctlError(f"{output} already exists.", "Name a new folder with -o.", code="exists")


@contextmanager
def _draft_of(output: Path) -> Iterator[Path]:
    """A hidden folder beside `output` that takes its name once all is on disk. A killed run's is cleared."""
    workshop = output.with_name(f".{output.name}.merging")
    workshop.mkdir(parents=True, exist_ok=True)
    lock, draft = FileLock(workshop / "lock"), workshop / "model"
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise LlmctlError(f"Another merge is writing {output}.", "Wait for it, or name another folder.") from error
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.iterdir()):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        _refuse_existing(output)
        draft.rename(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
        shutil.rmtree(workshop, ignore_errors=True)


def _copy_tokenizer(source: Path, draft: Path) -> None:
    """File by file, since saving it through transformers would tie it to this version. Leaves the template out."""
    with files.as_plain_utf8(source) as clean:
        for file in files.matching(Path(clean), (*files.VOCABULARIES, *files.SETTINGS, "tokeniz*.py")):
            shutil.copyfile(file, draft / file.name)
    config = files.read_json(draft / "tokenizer_config.json")
    if config.pop("chat_template", None):
        _write_json(draft / "tokenizer_config.json", config)


def standalone_template(spec: PromptSpec, tokenizer: Tokenizer) -> str:
    """The template, opened by statements that do what llmctl does around it."""
    source, statements = spec.template or "", []
    defaults = spec.template_args | ({"add_bos_token": tokenizer.adds_bos} if "add_bos_token" in source else {})
    for name, value in defaults.items():
        statements.append(f"set {name} = {name} if {name} is defined else {_literal(value)}")
    if spec.strip_system:
        statements.append('set messages = messages | rejectattr("role", "equalto", "system") | list')
    if spec.system is not None:
        system = _literal({"role": "system", "content": spec.system})
        statements.append(f'set messages = messages if messages[0].role == "system" else [{system}] + messages')
        probe = [{"role": "system", "content": "PROBE-SYSTEM"}, {"role": "user", "content": "Hi"}]
        if "PROBE-SYSTEM" not in jinja.attempt(source, probe, tokenizer.special_tokens):  # It has no system turn.
            joined = 'messages[:2] | map(attribute="content") | select | join("\\n\\n")'
            statements.append(f'set messages = [{{"role": "user", "content": {joined}}}] + messages[2:]')
    return "".join(f"{{% {statement} %}}\n" for statement in statements) + source


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _generation_config(plan: Plan, spec: PromptSpec, tokenizer: Tokenizer, reporter: Reporter) -> dict[str, object]:
    """The base's own defaults, with every end-of-turn token."""
    config = files.read_json(plan.base.folder / "generation_config.json") if plan.base.folder else {}
    config.pop("_from_model_config", None)
    ids = [tokenizer.eos_id, *spec.stop_ids, *map(tokenizer.added.get, spec.stop_tokens)]
    if stops := [token for token in dict.fromkeys(ids) if token is not None]:
        config["eos_token_id"] = stops
    # Stored as stop_strings, they would make every generate() call without a tokenizer fail.
    if markers := [marker for marker in spec.stop_tokens if marker not in tokenizer.added and not spec.fallback]:
        reporter.note(f"Give other programs these stop strings, which are not single tokens: {_literal(markers)}.")
    return config


def _write_json(path: Path, value: object) -> None:
    _write(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
