"""How each adapter was trained."""

from llmctl.plan import SAVED_RECORD, Fact, Record
from llmctl.prompts.choose import PromptRecord


def prompt_record(record: Record) -> PromptRecord:
    return PromptRecord(
        source=_source(record.template) or PromptRecord.source,
        trainer=record.trainer.value if record.trainer else None,
        system=record.system.value if record.system else None,
        system_source=_source(record.system),
        thinking=record.thinking.value if record.thinking else None,
        **record.template.value if record.template else {},
    )


def _source(fact: Fact | None) -> str | None:
    return None if not fact else SAVED_RECORD if fact.saved else fact.source
