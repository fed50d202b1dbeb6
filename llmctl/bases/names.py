"""What the name or stale path of a base says about the model."""

import os
import re
from dataclasses import dataclass

_MAKERS = {  # By how their models' names start.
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
    repo: str
    revision: str | None = None
    hub: str = "huggingface"


def parts_of(recorded: str) -> list[str]:
    return [part for part in re.split(r"[\\/]+", recorded) if part]


def from_cache_path(recorded: str) -> HubName | None:
    """The id that a path into a Hugging Face or ModelScope cache stands for."""
    path = "/" + "/".join(parts_of(recorded))
    if match := re.search(r"/models--([^/]+)(?:/snapshots/([^/]+))?$", path):
        return HubName(match[1].replace("--", "/"), match[2])
    if match := re.search(r"/models/([^/]+)--([^/]+)/snapshots/([^/]+)$", path):
        return HubName(f"{match[1]}/{match[2]}", None if match[3] == "master" else match[3], "modelscope")
    if match := re.search(r"modelscope/(?:hub/|models/)*(?!hub/|models/)([^/]+)/([^/]+)$", path, re.I):
        return HubName(f"{match[1]}/{match[2]}".replace("___", "."), None, "modelscope")
    return None


def model_name(recorded: str) -> str:
    """The name without its owner or folders."""
    known = from_cache_path(recorded)
    return (parts_of(known.repo if known else recorded) or [""])[-1].replace("___", ".")


def display_name(resolved: str) -> str:
    """A Hub id, or a folder's name. In a cache that name is a commit, so the id stands for it."""
    if not os.path.exists(resolved):
        return resolved
    path = os.path.abspath(resolved)
    known = from_cache_path(path)
    return known.repo if known else os.path.basename(path)


def guess_id(recorded: str) -> str | None:
    """The Hub id that a folder was probably downloaded from."""
    name, above = model_name(recorded), parts_of(recorded)[:-1]
    if above and above[-1].casefold() in OWNERS:
        return f"{above[-1]}/{name}"
    if _BNB_SUFFIX.search(name):
        return f"unsloth/{name}"
    if maker := maker_id(name):
        return maker
    is_home = len(above) < 2 or above[-2].casefold() in ("home", "users")
    if (
        not is_home
        and not FOLDER_WORD.fullmatch(re.split("[-_]", above[-1])[-1])
        and re.search(r"\d[bm]\b", name, re.I)
    ):
        return f"{above[-1]}/{name}"
    return None


def maker_id(name: str) -> str | None:
    return next((f"{owner}/{name}" for start, owner in _MAKERS.items() if re.match(start, name, re.I)), None)


def float_twin(repo: str) -> str | None:
    """The unquantised model behind one of Unsloth's 4-bit uploads."""
    return _BNB_SUFFIX.sub("", repo) if _BNB_SUFFIX.search(repo) else None


def same_model(one: str, other: str) -> bool:
    """Whether two ids or paths name one model, whoever hosts it and however it is quantised."""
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
