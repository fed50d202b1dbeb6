"""Whether a model reads images, with which processor, and how its trainer sized them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import AUDIO, OTHER_SENSES
from llmctl.adapters.trainers import axolotl, llamafactory, swift, unsloth
from llmctl.bases.base import Base
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.training import Resize, TrainingRecord
from llmctl.core.wording import some
from llmctl.plan import Plan
from llmctl.planning.placement import transformers_dtype
from llmctl.prompts.files import read_json
from llmctl.prompts.spec import ImageSpec
from llmctl.settings.intent import with_intent

_FRAMES = (("vision_start_token_id", "vision_end_token_id"), ("image_start_token_id", "image_end_token_id"))
_UNRECORDED = {
    swift.NAME: "it does not record variables such as MAX_PIXELS",
    unsloth.NAME: "it does not record its collator's `resize`",
}
_SIDES = {"width": "wide", "height": "high", "longer": "on the longer side", "shorter": "on the shorter side"}
_DROP_ALPHA = (llamafactory.NAME, swift.NAME, axolotl.NAME, unsloth.NAME)


def choose_images(
    base: Base, adapter: Adapter | None, record: TrainingRecord, *, as_released: bool = False
) -> tuple[ImageSpec | None, str]:
    """With how images are prepared, or why none are read."""
    config = base.config
    if config is None:
        return None, "unknown until the base is at hand"
    if not base.has_tower:
        return None, "the base has no vision tower"
    if adapter and "prompt_embeddings" in adapter.tensors:
        return None, "llmctl does not put images after prompt or prefix tuning"
    own = [find.folder_of(adapter.path), find.run_of(adapter.path)] if adapter else []
    try:
        folder, settings = next(((x, found) for x in (*own, base.folder) if x and (found := _settings(x))), (None, ()))
    except LlmctlError as error:  # Text does without them.
        return None, error.message.rstrip(".")
    if folder is None:
        return None, "the base's folder has no preprocessor_config.json"
    kind = str(config.get("model_type"))
    resize, how = _resize(record, config, adapter)
    if as_released:  # 0.1.0 opened images as a viewer does, and did not know of Unsloth's resizing.
        resize = (
            Resize() if record.trainer_name == unsloth.NAME else replace(resize, ignores_exif=False, drops_alpha=False)
        )
    frame = next(((config[start], config.get(end)) for start, end in _FRAMES if start in config), (None, None))
    spec = ImageSpec(processor=folder, model_type=kind, frame=frame, resize=resize, digest=digest(settings, resize))
    whose = "the processor saved with the adapter" if folder in own else "the base's processor"
    return spec, f"{whose}; {how}"


def _settings(folder: Path) -> tuple[object, ...]:
    """Empty if the folder has no image processor. Newer files hold it inside the processor's own."""
    whole, part = (read_json(folder / name) for name in ("processor_config.json", "preprocessor_config.json"))
    return (whole, part) if part or whole.get("image_processor") else ()


def _resize(record: TrainingRecord, config: dict[str, Any], adapter: Adapter | None) -> tuple[Resize, str]:
    """Returns what the trainer did to each image, and that in words."""
    trainer = record.trainer_name
    if record.resize:
        resize, why = record.resize.value, record.resize.reason
    else:
        resize, why = _default_resize(trainer, config, adapter), f"{trainer}'s default"
    most = resize.max_pixels
    is_qwen = str(config.get("model_type")).startswith("qwen")
    if is_qwen and trainer == llamafactory.NAME:
        resize = replace(resize, min_side=28)
    if is_qwen and trainer == swift.NAME:
        size = _swifts_size(resize.qwen_bounds, config["vision_config"])
        resize = replace(resize, options={"size": size})
        most = min(filter(None, [most, size["longest_edge"]]))
    if resize.size:
        how = f"{resize.size[0]} x {resize.size[-1]} pixels, {why}"
    elif resize.max_side:
        how = f"at most {resize.max_side:,} pixels {_SIDES[resize.side]}, {why}"
    else:
        how = f"at most {most:,} pixels, {why}" if most else "no other resizing is recorded"
    if trainer in _UNRECORDED and not record.resize:
        how += f" ({_UNRECORDED[trainer]})"
    return _as_opened(resize, record), how


def _default_resize(trainer: str | None, config: dict[str, Any], adapter: Adapter | None) -> Resize:
    if trainer == unsloth.NAME:
        return unsloth.default_resize(config, is_mac=adapter is not None and adapter.format == "mlx")
    return llamafactory.RESIZE if trainer == llamafactory.NAME else Resize()


def _as_opened(resize: Resize, record: TrainingRecord) -> Resize:
    """Adds where the trainer opened an image otherwise than a viewer does."""
    trainer = record.trainer_name
    # `datasets` turns the images that it decodes. LLaMA-Factory lets it decode those that lie inside a data set.
    holds_images = any(rows.path and rows.path.suffix in (".parquet", ".arrow") for rows in record.row_files)
    if trainer == swift.NAME or (trainer == llamafactory.NAME and not holds_images):
        resize = replace(resize, ignores_exif=True)
    return replace(resize, drops_alpha=True) if trainer in _DROP_ALPHA else resize


def _swifts_size(bounds: dict[str, int], tower: dict[str, Any]) -> dict[str, int]:
    """It sizes Qwen's images with qwen-vl-utils, whose limits are not the processor's."""
    token = (tower.get("patch_size", 14) * tower.get("spatial_merge_size", 2)) ** 2

    def pixels(end: str, default: int) -> int:
        return token * (bounds.get(f"image_{end}_token_num") or bounds.get(f"{end}_pixels", 0) // token or default)

    return {"shortest_edge": pixels("min", 4), "longest_edge": pixels("max", 16384)}


def unused_towers(adapter: Adapter, spec: ImageSpec | None) -> Iterator[Problem]:
    if spec:
        unused, why = [key for key in adapter.tensors if AUDIO.search(key)], "No audio is read, so {} audio"
    else:
        unused = [key for key in adapter.tensors if OTHER_SENSES.search(key)]
        why = "This model reads only text, so {} image or audio"
    if unused:
        yield Problem("warning", "vision_dropped", f"{why.format(len(unused))} tensors are left out: {some(unused)}.")


def for_images(plan: Plan) -> Plan:
    """The plan of the whole model in transformers, which answers the requests with images."""
    precision = replace(plan.precision, dtype=transformers_dtype(plan))
    return replace(
        plan, runner="transformers", precision=precision, settings=with_intent(plan.settings, only_images=True)
    )
