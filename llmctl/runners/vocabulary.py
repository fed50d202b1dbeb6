"""How many tokens a model has rows for, once an adapter's tokenizer has added its own."""

from contextlib import suppress
from pathlib import Path

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import LlmctlError
from llmctl.prompts.tokenizer import load_tokenizer
from llmctl.runners.config import RunnerConfig


def rows_for_tokenizer(rows: int, adapter: Adapter, runner_config: RunnerConfig) -> int:
    """Returns how many rows the embedding needs for an adapter's tokenizer, where the base has `rows`.

    The table grows only for a tokenizer that is larger than both the table and the base's tokenizer. Tables are often
    padded past their tokenizer, and a few bases name tokens that they have no row for.
    """

    def tokenizer_size(folder: Path | None) -> int:
        with suppress(LlmctlError):  # Whoever needs that tokenizer says what is wrong with it.
            return load_tokenizer(folder, runner_config.trust_remote_code).size if folder else 0
        return 0

    saved_with_adapter = adapter.path if (adapter.path / "tokenizer_config.json").is_file() else None
    folder = runner_config.tokenizers.get(adapter.name, saved_with_adapter)
    if folder == runner_config.base.folder:
        return rows
    size = tokenizer_size(folder)
    if size > rows and size > tokenizer_size(runner_config.base.folder):
        return size
    return rows
