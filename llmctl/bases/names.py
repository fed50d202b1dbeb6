"""Works out which model a name stands for, even a path that is stale or from another machine."""

import os
import re
from dataclasses import dataclass

_MAKERS = {  # Each maker's account on the Hub, by how its models' names start.
    r"qwen\d|qwen-|qwq": "Qwen",
    r"(meta-)?llama-[234]\b": "meta-llama",
    r"(code)?gemma-\d": "google",
    r"m[io]n?[sx]tral-|ministral-": "mistralai",
    r"phi-\d": "microsoft",
    r"deepseek-": "deepseek-ai",
    r"smollm": "HuggingFaceTB",
    r"glm-\d|chatglm": "zai-org",
    r"internlm": "internlm",
    r"yi-\d": "01-ai",
    r"tinyllama-": "TinyLlama",
    r"minicpm": "openbmb",
    r"baichuan\d?-": "baichuan-inc",
    r"minimind": "jingyaogong",
}
OWNERS = {owner.casefold() for owner in (*_MAKERS.values(), "unsloth", "NousResearch", "allenai", "tiiuae")}
FOLDER_WORD = re.compile(  # Usual names of folders, which are not owners.
    r"(models?|llms?|data|ckpts?|checkpoints?|weights|out(puts?)?|saves|tmp|cache|hub|hf|pretrained"
    r"|downloads?|desktop|documents|work(space)?|content|root|shm|mnt|input|base)\d*|\.*|[a-z]:",
    re.I,
)
_BNB_SUFFIX = re.compile(r"(-unsloth)?-bnb-4bit$", re.I)
_FORMAT_SUFFIX = re.compile(r"(-(hf|bf16|fp16|(unsloth-)?bnb-[48]bit))+$", re.I)
MLX_SUFFIX = re.compile(r"(-mlx)?-\d-?bit(-mlx|-dwq)?$", re.I)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")  # The first present wins.
VALUE_HEADS = ("value_head.safetensors", "value_head.bin")  # LLaMA-Factory saves a reward model's head apart.
SWIFTS_TOWER = "vit.safetensors"
# Trainers save these beside a LoRA and load them over the base's weights, and so does llmctl.
SECOND_WEIGHTS = (
    SWIFTS_TOWER,
    "non_lora_trainables.bin",  # LLaVA and its many forks.
    "non_lora_state_dict.bin",  # Qwen-VL-Series-Finetune.
    "trainable_params.bin",  # LongLoRA.
)


@dataclass(frozen=True)
class HubName:
    """A repository's id and revision, and the hub that it is on."""

    repo: str
    revision: str | None = None
    hub: str = "huggingface"


def parts_of(recorded: str) -> list[str]:
    """Splits a path or an id into its parts, at slashes and backslashes alike."""
    return [part for part in re.split(r"[\\/]+", recorded) if part]


def from_cache_path(recorded: str) -> HubName | None:
    """Returns the repository that a path into a Hugging Face or ModelScope cache stands for, or else None."""
    path = "/" + "/".join(parts_of(recorded))
    if match := re.search(r"/models--([^/]+)(?:/snapshots/([^/]+))?$", path):
        return HubName(match[1].replace("--", "/"), match[2])
    if match := re.search(r"/models/([^/]+)--([^/]+)/snapshots/([^/]+)$", path):
        return HubName(f"{match[1]}/{match[2]}", None if match[3] == "master" else match[3], "modelscope")
    if match := re.search(r"modelscope/(?:hub/|models/)*(?!hub/|models/)([^/]+)/([^/]+)$", path, re.I):
        return HubName(f"{match[1]}/{match[2]}".replace("___", "."), None, "modelscope")
    return None


def model_name(recorded: str) -> str:
    """Returns a model's bare name, such as "Qwen3-4B", from its id, its path, or its path in a hub's cache."""
    cached = from_cache_path(recorded)
    parts = parts_of(cached.repo if cached else recorded)
    return parts[-1].replace("___", ".") if parts else ""  # ModelScope writes a dot as "___" in a folder's name.


def display_name(resolved: str) -> str:
    """Returns the name to show for a base: its Hub id, or its folder's name.

    In a hub's cache the folder's name is a commit, so the id is shown instead.
    """
    if not os.path.exists(resolved):
        return resolved
    path = os.path.abspath(resolved)
    cached = from_cache_path(path)
    return cached.repo if cached else os.path.basename(path)


def guess_id(recorded: str) -> str | None:
    """Returns the Hub id that the folder at this path was probably downloaded from, or None if there is no telling."""
    name = model_name(recorded)
    folders_above = parts_of(recorded)[:-1]
    parent = folders_above[-1] if folders_above else ""
    if parent.casefold() in OWNERS:
        return f"{parent}/{name}"
    if _BNB_SUFFIX.search(name):
        return f"unsloth/{name}"
    if id_with_maker := maker_id(name):
        return id_with_maker
    # An unknown parent folder may be the owner, unless it is a top or home folder, or is named like "my_models".
    if len(folders_above) < 2 or folders_above[-2].casefold() in ("home", "users"):
        return None
    is_plain_folder = FOLDER_WORD.fullmatch(re.split("[-_]", parent)[-1])
    has_model_size = re.search(r"\d[bm]\b", name, re.I)
    return f"{parent}/{name}" if has_model_size and not is_plain_folder else None


def maker_id(name: str) -> str | None:
    """Returns "maker/name" for a model whose name shows who made it, as "Qwen3-4B" does, or else None."""
    return next((f"{owner}/{name}" for start, owner in _MAKERS.items() if re.match(start, name, re.I)), None)


def unquantised_id(repo: str) -> str | None:
    """Returns the id of the unquantised model behind one of Unsloth's 4-bit uploads, or None for any other id."""
    return _BNB_SUFFIX.sub("", repo) if _BNB_SUFFIX.search(repo) else None


def same_model(one: str, other: str) -> bool:
    """Returns whether two ids or paths name one model, whoever hosts it and however it is quantised."""
    return _plain_name(one) == _plain_name(other)


def _plain_name(text: str) -> str:
    """Returns a model's name without what uploaders and download tools add to it."""
    name = model_name(text)
    with_owner = re.fullmatch(r"(.+?)(?:--|_+)(.+)", name)  # As in the folder Qwen_Qwen3-4B.
    if with_owner and with_owner[1].casefold() in OWNERS and maker_id(with_owner[2]):
        name = with_owner[2]
    name = _FORMAT_SUFFIX.sub("", name)
    name = MLX_SUFFIX.sub("", name)
    return re.sub(r"[._ ]", "-", name).casefold().removeprefix("meta-")
