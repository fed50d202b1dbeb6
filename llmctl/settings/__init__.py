"""What the user asked for. Flags come first, then the environment, then files, then these defaults."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import platformdirs

from llmctl.request import Sampling

Quant = Literal["auto", "nf4", "fp4", "int8", "none"]
Dtype = Literal["auto", "bf16", "fp16", "fp32"]
RunnerName = Literal["auto", "fast", "transformers"]
REMOTE_FIELDS = ("url", "api_key", "ssh", "ssh_command", "ssh_config", "ray", "replicas")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The model options, under the names of their flags."""

    adapters: tuple[str, ...] = ()  # Each is [NAME=]PATH_OR_ID; the first is the default.
    model: str | None = None
    tokenizer: str | None = None
    quant: Quant = "auto"
    dtype: Dtype = "auto"
    device: str = "auto"
    runner: RunnerName = "auto"
    template: str = "auto"
    system: str | None = None
    strip_system: bool = False
    max_seq: int | None = None
    max_batch: int | None = None
    threads: int | None = None
    rope_scaling: str | None = None
    trust_remote_code: bool = False
    trained_with: tuple[str, ...] = ()  # Files: the config that the trainer was given, or the rows it trained on.
    think: bool | None = None  # The default for requests that do not say.
    url: str | None = None  # At most one of url, ssh and ray is set: the model then runs there.
    api_key: str | None = field(default=None, repr=False)
    ssh: str | None = None
    ssh_command: str | None = None
    ssh_config: str | None = None
    ray: str | None = None
    replicas: int | None = None
    sampling: Sampling = field(default_factory=Sampling)  # Defaults for requests.
    origin: str | None = None  # Where `adapters` and `model` came from, if not from flags: a variable or a file.
    named: str | None = None  # The model's name in a settings file, if it has one.
    # The fields, sampling's too, that flags or variables set. It lets `--quant auto` overrule a file.
    given: tuple[str, ...] | None = field(default=None, compare=False, repr=False)


def cache_folder() -> Path:
    """Where packed weights and built tokenizers are kept. All of it can be rebuilt."""
    return Path(os.environ.get("LLMCTL_CACHE") or platformdirs.user_cache_dir("llmctl", appauthor=False))
