"""Works out what an mmproj file will hold, writes it, and reads it back."""

from pathlib import Path
from typing import Any

from llmctl.core.errors import summary
from llmctl.core.reporter import Reporter
from llmctl.export import provenance
from llmctl.export.gguf import file
from llmctl.export.gguf.kinds import Metadata
from llmctl.export.gguf.vision.layout import tower_from_file
from llmctl.export.gguf.vision.projectors import PROJECTORS
from llmctl.export.gguf.vision.sizes import TrainedSize
from llmctl.export.merged_tower import MergedTower, merge_tower
from llmctl.files.folders import check_room
from llmctl.models import Unsupported
from llmctl.plan import Plan
from llmctl.prompts.files import as_plain_utf8
from llmctl.prompts.spec import ImageSpec
from llmctl.system.quiet import quiet_libraries


def mmproj_of(path: Path) -> Path:
    return path.with_suffix(".mmproj.gguf")


class Mmproj:
    """All that the tower's file will hold. The constructor raises Unsupported if llama.cpp cannot run the tower."""

    def __init__(self, plan: Plan, context: int) -> None:
        images = plan.models[plan.default_name].prompt.images
        if images is None:
            raise Unsupported("llmctl itself shows this model no images, and `llmctl inspect-adapter` says why")
        if images.model_type not in PROJECTORS:
            raise Unsupported(f"llmctl cannot write the tower of a {images.model_type} model")
        self._plan = plan
        self.resize = images.resize
        self.projector = PROJECTORS[images.model_type]
        self.tower = merge_tower(plan)
        self.described = self.projector.describe(self.tower.network)
        self._processor = _processor_settings(images)
        self.sizing = self.projector.sizing(TrainedSize(self.described, self._processor, images, context))

    def write(self, path: Path, model_type_name: str, reporter: Reporter) -> None:
        """Writes the file, to go beside a language model whose weights have this type.

        The tower is never quantised: it is small, and rounding changes what it sees more than it changes a text.
        """
        type_name = "F32" if model_type_name == "F32" else "F16"
        matrix_type = file.Type.__members__[type_name]
        tensors = {
            place.name: (place.tensor(self.tower), file.Type.F32 if place.is_exact else matrix_type)
            for place in self.described.places
        }
        size = sum(file.byte_size(tensor.shape, ggml_type) for tensor, ggml_type in tensors.values())
        path.unlink(missing_ok=True)
        check_room(path.parent, size)
        with reporter.task(f"Writing the tower as {type_name}", size, "B") as advance:
            file.write(path, self._metadata(type_name), tensors, advance)

    def read_back(self, path: Path) -> MergedTower:
        """Returns the tower that a written file holds."""
        stored = file.read_tensors(path)
        return tower_from_file({place: stored[place.name] for place in self.described.places}, self.tower)

    def _metadata(self, type_name: str) -> Metadata:
        is_normalised = self._processor.get("do_normalize")
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "general.description": provenance.description(self._plan.setup),
            **file.type_metadata(type_name),
            "clip.projector_type": self.projector.name,
            "clip.vision.image_mean": _by_channel(self._processor["image_mean"] if is_normalised else 0),
            "clip.vision.image_std": _by_channel(self._processor["image_std"] if is_normalised else 1),
            **self.described.metadata,
            **self.sizing.metadata,
            **self.sizing.flags.metadata,
        }


def _processor_settings(images: ImageSpec) -> dict[str, Any]:
    """Returns the image processor's settings, with its class's defaults and the options that the trainer gave it."""
    quiet_libraries()
    import transformers

    try:
        with as_plain_utf8(images.processor) as folder:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Unsupported(f"its image processor cannot be loaded ({summary(error)})") from error
    return processor.to_dict() | images.resize.options


def _by_channel(setting: Any) -> list[float]:
    """Returns a processor's setting for red, green and blue. It may have one number for all three."""
    values = [setting] * 3 if isinstance(setting, int | float) else setting
    return [float(value) for value in values]
