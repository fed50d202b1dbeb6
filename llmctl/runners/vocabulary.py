"""How many tokens a model has rows for, once an adapter's tokenizer has added its own."""

from contextlib import suppress
from pathlib import Path

from llmctl.errors import LlmctlError
from llmctl.plan import Adapter, Plan
from llmctl.prompts.tokenizer import load_tokenizer


def rows_for_tokenizer(rows: int, adapter: Adapter, plan: Plan) -> int:
    """Tables are often padded past their tokenizer, and a few bases name tokens that they have no row for."""

    def size(folder: Path | None) -> int:
        with suppress(LlmctlError):  # Whoever needs that tokenizer says what is wrong with it.
            return load_tokenizer(folder, plan.settings.trust_remote_code).size if folder else 0
        return 0

    spec = plan.prompts.get(adapter.name)
    folder = spec.tokenizer if spec else adapter.path if (adapter.path / "tokenizer_config.json").is_file() else None
    if folder == plan.base.folder or (own := size(folder)) <= rows:
        return rows
    return own if own > size(plan.base.folder) else rows
