"""Decides whether a model reads images, with which processor, and at what size its trainer gave them to it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import AUDIO, TOWER_KEYS
from llmctl.adapters.trainers import axolotl, llamafactory, swift, unsloth
from llmctl.bases.base import Base
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import Resize, TrainingRecord
from llmctl.core.wording import some
from llmctl.plan import Plan
from llmctl.planning import old_batches
from llmctl.planning.placement import transformers_dtype
from llmctl.prompts.files import read_json
from llmctl.prompts.spec import ImageSpec
from llmctl.settings.intent import with_intent

# The keys under which a config names the tokens that open and close an image.
_IMAGE_MARKER_KEYS = (("vision_start_token_id", "vision_end_token_id"), ("image_start_token_id", "image_end_token_id"))
_WHY_RESIZE_IS_UNRECORDED = {
    swift.NAME: "it does not record variables such as MAX_PIXELS",
    unsloth.NAME: "it does not record its collator's `resize`",
}
_SIDES = {"width": "wide", "height": "high", "longer": "on the longer side", "shorter": "on the shorter side"}
_TRAINERS_THAT_DROP_ALPHA = (llamafactory.NAME, swift.NAME, axolotl.NAME, unsloth.NAME)


def choose_images(
    base: Base, adapter: Adapter | None, record: TrainingRecord, *, as_in_0_1: bool = False
) -> tuple[ImageSpec | None, str]:
    """Returns how a model's images are prepared, or None if it reads none, and the reason to show the user.

    The processor is the one saved with the adapter, or else the base's. `as_in_0_1` is for a batch that 0.1.0 began.
    """
    config = base.config
    if config is None:
        return None, "unknown until the base is at hand"
    if not base.has_tower:
        return None, "the base has no vision tower"
    if adapter and "prompt_embeddings" in adapter.tensors:
        return None, "llmctl does not put images after prompt or prefix tuning"

    adapter_folders = [find.folder_of(adapter.path), find.run_of(adapter.path)] if adapter else []
    try:
        for folder in filter(None, [*adapter_folders, base.folder]):
            if processor_configs := _read_processor_configs(folder):
                break
        else:
            return None, "the base's folder has no preprocessor_config.json"
    except LlmctlError as error:  # A damaged file is no error here, since text needs no processor.
        return None, error.message.rstrip(".")

    resize = _trained_resize(record, config, adapter)
    resize_reason = _describe_resize(resize, record, config)
    if as_in_0_1:
        resize = old_batches.resize_as_in_0_1(resize, record.trainer_name)
    spec = ImageSpec(
        processor=folder,
        model_type=str(config.get("model_type")),
        frame=_image_marker_ids(config),
        resize=resize,
        digest=digest(processor_configs, resize),
    )
    whose = "the processor saved with the adapter" if folder in adapter_folders else "the base's processor"
    return spec, f"{whose}; {resize_reason}"


def _image_marker_ids(config: dict[str, Any]) -> tuple[int | None, int | None]:
    """Returns the ids of the tokens that open and close an image in a prompt, each None if the config names none."""
    for start_key, end_key in _IMAGE_MARKER_KEYS:
        if start_key in config:
            return config[start_key], config.get(end_key)
    return None, None


def _read_processor_configs(folder: Path) -> tuple[object, ...]:
    """Returns the contents of a folder's two processor files, or nothing if neither describes an image processor.

    Newer releases of transformers keep the image processor's settings inside processor_config.json.
    """
    processor = read_json(folder / "processor_config.json")
    image_processor = read_json(folder / "preprocessor_config.json")
    if image_processor or processor.get("image_processor"):
        return processor, image_processor
    return ()


def _trained_resize(record: TrainingRecord, config: dict[str, Any], adapter: Adapter | None) -> Resize:
    """Returns what the trainer did to each image: what it recorded, or else its default, with its fixed habits."""
    trainer = record.trainer_name
    resize = record.resize.value if record.resize else _default_resize(trainer, config, adapter)
    if _is_qwen(config) and trainer == llamafactory.NAME:
        resize = replace(resize, min_side=28)
    if _is_qwen(config) and trainer == swift.NAME:
        resize = replace(resize, options={"size": _swift_qwen_size(resize.qwen_bounds, config["vision_config"])})
    return _with_exif_and_alpha(resize, record)


def _describe_resize(resize: Resize, record: TrainingRecord, config: dict[str, Any]) -> str:
    """Puts a resizing and its source into words, as in "at most 512 pixels wide, Unsloth's default"."""
    trainer = record.trainer_name
    origin = record.resize.reason if record.resize else f"{trainer}'s default"
    max_pixels = resize.max_pixels
    if _is_qwen(config) and trainer == swift.NAME:
        max_pixels = min(filter(None, [max_pixels, resize.options["size"]["longest_edge"]]))

    if resize.size:
        description = f"{resize.size[0]} x {resize.size[-1]} pixels, {origin}"
    elif resize.max_side:
        description = f"at most {resize.max_side:,} pixels {_SIDES[resize.side]}, {origin}"
    elif max_pixels:
        description = f"at most {max_pixels:,} pixels, {origin}"
    else:
        description = "no other resizing is recorded"
    if trainer in _WHY_RESIZE_IS_UNRECORDED and not record.resize:
        description += f" ({_WHY_RESIZE_IS_UNRECORDED[trainer]})"
    return description


def _is_qwen(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("qwen")


def _default_resize(trainer: str | None, config: dict[str, Any], adapter: Adapter | None) -> Resize:
    """Returns how a trainer resizes images when it is told nothing about that."""
    if trainer == unsloth.NAME:
        return unsloth.default_resize(config, is_mac=adapter is not None and adapter.format == "mlx")
    return llamafactory.RESIZE if trainer == llamafactory.NAME else Resize()


def _with_exif_and_alpha(resize: Resize, record: TrainingRecord) -> Resize:
    """Returns `resize` with whether the trainer ignored a photo's EXIF rotation, and dropped transparency."""
    trainer = record.trainer_name
    # `datasets` rotates the images that it decodes. LLaMA-Factory lets it decode only those stored inside a data set.
    rows_hold_images = any(rows.path and rows.path.suffix in (".parquet", ".arrow") for rows in record.row_files)
    if trainer == swift.NAME or (trainer == llamafactory.NAME and not rows_hold_images):
        resize = replace(resize, ignores_exif=True)
    if trainer in _TRAINERS_THAT_DROP_ALPHA:
        resize = replace(resize, drops_alpha=True)
    return resize


def _swift_qwen_size(bounds: dict[str, int], vision_config: dict[str, Any]) -> dict[str, int]:
    """Returns the processor's `size` option that sizes Qwen's images as ms-swift does: the least and the most pixels.

    ms-swift uses qwen-vl-utils, whose limits are not the processor's. `bounds` may set each in tokens or in pixels.
    """
    pixels_per_token = (vision_config.get("patch_size", 14) * vision_config.get("spatial_merge_size", 2)) ** 2
    min_tokens = bounds.get("image_min_token_num") or bounds.get("min_pixels", 0) // pixels_per_token or 4
    max_tokens = bounds.get("image_max_token_num") or bounds.get("max_pixels", 0) // pixels_per_token or 16384
    return {"shortest_edge": min_tokens * pixels_per_token, "longest_edge": max_tokens * pixels_per_token}


def check_unused_tower_tensors(adapter: Adapter, *, reads_images: bool) -> list[Problem]:
    """Returns a warning if an adapter has tensors for an audio tower, or for a vision tower that will not be used."""
    if reads_images:
        unused = [key for key in adapter.tensors if AUDIO.search(key)]
        cause = f"No audio is read, so {len(unused)} audio"
    else:
        unused = [key for key in adapter.tensors if TOWER_KEYS.search(key)]
        cause = f"This model reads only text, so {len(unused)} image or audio"
    if not unused:
        return []
    return [Problem("warning", "vision_dropped", f"{cause} tensors are left out: {some(unused)}.")]


def for_images(plan: Plan) -> Plan:
    """Returns the plan for a second copy of the model, whole and in transformers, that answers requests with images."""
    precision = replace(plan.precision, dtype=transformers_dtype(plan))
    return replace(
        plan, runner="transformers", precision=precision, settings=with_intent(plan.settings, only_images=True)
    )
