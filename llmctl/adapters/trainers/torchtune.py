"""Reads torchtune's config, which torchtune copies into the run."""

from llmctl.adapters.trainers.common import Config, SideFile, Trainer, Values, text_of
from llmctl.core.precision import Precision
from llmctl.core.training import TrainingRecord

NAME = "torchtune"


def recognises(values: Values) -> bool:
    """Returns whether a config's settings are torchtune's, which gives its model as a `_component_` to build."""
    return isinstance(values.get("model"), dict) and "_component_" in values["model"]


def read(config: Config) -> TrainingRecord:
    """Returns what a torchtune config says of training. Of several data sets, only the first is looked at."""
    model = config.get("model") or {}
    dataset = config.get("dataset") or {}
    if isinstance(dataset, list):
        dataset = dataset[0]
    checkpointer = config.get("checkpointer") or {}
    is_quantised = "qlora_" in str(model.get("_component_")) or model.get("quantize_base")
    base = text_of(checkpointer.get("checkpoint_dir"))
    system = text_of(dataset.get("new_system_prompt"))
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.fact(base) if base else None,
        precision=config.fact(Precision(quant="nf4" if is_quantised else "none")),
        template=config.fact({"template": "alpaca" if "alpaca" in str(dataset.get("_component_")) else None}),
        system=config.fact(system) if system else None,
    )


def read_repo_id(config: Config) -> TrainingRecord:
    """Returns a record with the base's Hub id, from the original_repo_id.json that torchtune leaves in a run."""
    return TrainingRecord(trainer=config.fact(NAME), base=config.text_fact("repo_id"))


TRAINER = Trainer(
    name=NAME,
    recognises=recognises,
    read=read,
    side_files=(SideFile("original_repo_id.json", read_repo_id), SideFile("torchtune_config.yaml", read)),
)
