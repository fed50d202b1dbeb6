"""Declares the model options, one to a line. `chain` fills them in from flags, variables and files."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import platformdirs

from llmctl.core import limits
from llmctl.core.errors import UsageError
from llmctl.core.precision import Dtype
from llmctl.core.request import Sampling
from llmctl.settings.begun import Begun as Begun
from llmctl.settings.options import Option, option, options_of, wrong_value

Quant = Literal["auto", "nf4", "fp4", "int8", "none"]
ExpertQuant = Literal["auto", "nf4", "none"]
RunnerName = Literal["auto", "fast", "transformers"]
URL_KEY_VARIABLE = "LLMCTL_URL_API_KEY"
_DEVICES = r"auto|cpu|mps|cuda(:[0-9]{1,3})?"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The model options, under the names of their flags."""

    adapters: tuple[str, ...] = option(
        (),
        "[NAME=]PATH_OR_ID",
        "An adapter's folder or Hub id. Repeat it to load several; the first is the default.",
        flags="--adapter -a",
    )
    model: str | None = option(
        None, "PATH_OR_ID", "The adapter's base, or a full model.", flags="--model -m --model-path"
    )
    tokenizer: str | None = option(None, "PATH_OR_ID", "A tokenizer in place of the adapter's or the base's.")
    trained_with: tuple[str, ...] = option(
        (), "FILE", "The script, notebook or config that trained it, or its rows. May be repeated."
    )
    strength: float = option(
        1.0, "X", "Scale each adapter's update: 1 is as trained, and 0 is the base.", min=0, max=limits.STRENGTH
    )
    quant: Quant = option("auto", None, "How the base's weights are quantised. auto follows the training.")
    expert_quant: ExpertQuant = option(
        "auto", None, "How a mixture's experts are quantised. auto takes nf4 if training did, or to make them fit."
    )
    dtype: Dtype = option("auto", None, "The precision to compute in.")
    device: str = option("auto", "auto|cpu|cuda|cuda:N|mps", "Where the model runs.", pattern=_DEVICES)
    runner: RunnerName = option("auto", None, "auto takes the fast runner if it supports the model.")
    template: str = option(
        "auto", "NAME_OR_FILE", "The prompt format: auto, chatml, alpaca, markers and others, or a file."
    )
    system: str | None = option(None, "TEXT", "The system prompt, for requests that bring none.", per_request=True)
    strip_system: bool = option(False, None, "Leave system messages out of the prompt.", per_request=True)
    think: bool | None = option(
        None, None, "Think before answering, unless a request says.", flags="--think/--no-think", per_request=True
    )
    max_seq: int | None = option(None, "N", "The context, in tokens: prompt and answer together.", min=1)
    max_pixels: int | None = option(
        None, "N", "The most pixels of an image that the model sees. The default follows the training.", min=1
    )
    max_batch: int | None = option(None, "N", "How many requests run at once.", min=1)
    threads: int | None = option(None, "N", "CPU threads. The default is one for each physical core.", min=1)
    draft: bool | None = option(
        None,
        None,
        "Check several guessed tokens in a step. On by default where no answer changes.",
        flags="--draft/--no-draft",
    )
    rope_scaling: str | None = option(
        None, "yarn|linear|dynamic|none", "Stretch the context. A factor may follow, as in yarn:4."
    )
    trust_remote_code: bool = option(False, None, "Run Python code that comes with the model.")

    # At most one of url, ssh and ray is set: the model then runs there.
    url: str | None = option(
        None, "URL", "Use a running OpenAI-compatible server. --adapter and --model then name its models.", place="url"
    )
    # Not LLMCTL_API_KEY, which guards the user's own server and must not go to whichever one --url names.
    api_key: str | None = option(
        None,
        "KEY",
        "That server's key. Its variable is LLMCTL_URL_API_KEY.",
        place="url",
        own_variable=URL_KEY_VARIABLE,
    )
    ssh: str | None = option(
        None, "HOST", "Run on this host, through ssh. Adapters and models are then that host's.", place="ssh"
    )
    ssh_command: str | None = option(
        None, "COMMAND", "How that host's shell starts llmctl, as in .venv/bin/llmctl.", place="ssh"
    )
    ssh_config: str | None = option(None, "FILE", "A config for ssh, in place of ~/.ssh/config.", place="ssh")
    ray: str | None = option(
        None, "ADDRESS|local", "Run on this Ray cluster; local starts one on this machine.", place="ray"
    )
    replicas: int | None = option(None, "N", "How many engines run on it. The default is 1.", min=1, place="ray")

    sampling: Sampling = field(default_factory=Sampling)  # Defaults for requests.

    def __post_init__(self) -> None:
        """Checks each value, and turns paths and single strings into the types above. None means the default."""
        for name, declared in options_of(Settings).items():
            value = getattr(self, name)
            object.__setattr__(self, name, getattr(Settings, name) if value is None else declared.checked(value))
        if not isinstance(self.sampling, Sampling):
            raise wrong_value("sampling", "a Sampling, such as Sampling(temperature=0)", f"{self.sampling!r:.60}")


# The fields of Sampling that have flags. Sampling itself checks their values.
SAMPLING = (
    Option("max_tokens", int, "N", "The longest answer, in tokens."),
    Option("temperature", float, "X", "0 is greedy; higher is more varied."),
    Option("top_p", float, "X", "Sample from the likeliest tokens that add up to this probability."),
    Option("top_k", int, "N", "Sample from this many of the likeliest tokens; 0 turns it off."),
    Option("min_p", float, "X", "Drop tokens less likely than this share of the likeliest."),
    Option("repetition_penalty", float, "X", "Above 1, makes tokens that have appeared less likely."),
    Option("seed", int, "N", "Makes sampling repeatable."),
    Option("stop", list[str], "TEXT", "End the answer at this text. May be repeated."),
)
OPTIONS = options_of(Settings) | {each.name: each for each in SAMPLING}


def _options_for(place: str | None) -> tuple[Option, ...]:
    """Returns the options that apply only where the model runs at `place`, or for None those that apply anywhere."""
    return tuple(each for each in options_of(Settings).values() if each.place == place)


MODEL = _options_for(None)
URL = _options_for("url")
SSH = _options_for("ssh")
RAY = _options_for("ray")
# These are fixed once a server has loaded its model. The three that are left out still mean something with --url:
# they choose among the server's models, and limit the requests that are sent at once.
LOAD_OPTIONS = {each.name for each in MODEL if not each.per_request} - {"adapters", "model", "max_batch"}
REMOTE_FIELDS = tuple(each.name for each in (*URL, *SSH, *RAY))


def check_device(device: str, source: str = "--device") -> None:
    """Raises UsageError unless `device` is a valid --device. `source` is the flag or variable to blame."""
    if wanted := OPTIONS["device"].mismatch(device):
        raise UsageError(f"{source} cannot be {device!r}.", f"Use {wanted}.")


def check_strength(strength: float, source: str = "--strength") -> None:
    """Raises UsageError unless `strength` is a valid --strength. `source` is the flag or variable to blame."""
    if wanted := OPTIONS["strength"].mismatch(strength):
        raise UsageError(f"{source} cannot be {strength!r:.60}.", f"Use {wanted}: 1 is as trained, and 0.5 is half.")


def cache_folder() -> Path:
    """Returns the folder where packed weights and built tokenizers are kept. All of it can be rebuilt."""
    return Path(os.environ.get("LLMCTL_CACHE") or platformdirs.user_cache_dir("llmctl", appauthor=False))


def cache_limit(variable: str, unit_bytes: float, default: int, fix: str) -> int:
    """Returns the bytes that a cache may hold: the number of units in an environment variable, or else `default`."""
    text = os.environ.get(variable)
    if not text:
        return default
    with suppress(ValueError):
        size = float(text) * unit_bytes
        if 0 <= size < math.inf:
            return int(size)
    raise UsageError(f"{variable} cannot be {text!r}.", fix)
