"""torchtune, which copies its config into the run."""

from llmctl.adapters.trainers.common import Config, Values, text_of
from llmctl.core.precision import Precision
from llmctl.core.training import TrainingRecord

NAME = "torchtune"


def recognises(values: Values) -> bool:
    return isinstance(values.get("model"), dict) and "_component_" in values["model"]


def read(config: Config) -> TrainingRecord:
    model, dataset = config.get("model") or {}, config.get("dataset") or {}
    dataset = dataset[0] if isinstance(dataset, list) else dataset
    is_quantised = "qlora_" in str(model.get("_component_")) or model.get("quantize_base")
    base = text_of((config.get("checkpointer") or {}).get("checkpoint_dir"))
    system = text_of(dataset.get("new_system_prompt"))
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.fact(base) if base else None,
        precision=config.fact(Precision(quant="nf4" if is_quantised else "none")),
        template=config.fact({"template": "alpaca" if "alpaca" in str(dataset.get("_component_")) else None}),
        system=config.fact(system) if system else None,
    )


def read_repo(config: Config) -> TrainingRecord:
    return TrainingRecord(trainer=config.fact(NAME), base=config.said("repo_id"))
