"""Unsloth, which leaves only marks in adapter_config.json."""

from llmctl.adapters.trainers.common import Config
from llmctl.plan import Precision, TrainingRecord

NAME = "Unsloth"
METHOD = "unsloth_training_method"  # Unsloth Studio adds this to the config.


def read_marks(config: Config) -> TrainingRecord:
    method = config.get(METHOD)
    if not (method or config.get("revision") == "unsloth" or "unsloth_fixed" in str(config.get("auto_mapping"))):
        return TrainingRecord()
    precision = Precision(quant="nf4" if method == "qlora" else "none")
    return TrainingRecord(
        trainer=config.fact(NAME), precision=config.fact(precision) if method in ("qlora", "lora") else None
    )
