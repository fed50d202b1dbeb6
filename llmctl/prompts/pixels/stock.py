"""Any family's image processor, from transformers. Loading it imports torch, and takes seconds."""

from typing import Any

import PIL.Image

from llmctl.core.errors import LlmctlError, RequestError, summary
from llmctl.files.images import Size
from llmctl.prompts.files import as_plain_utf8
from llmctl.prompts.pixels.base import ImageProcessor, Layout, Processed
from llmctl.prompts.spec import ImageSpec, PromptSpec
from llmctl.system.quiet import quiet_libraries

# A processor's outputs that describe the text, and that the vision tower therefore does not take.
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class StockProcessor(ImageProcessor):
    def __init__(self, spec: PromptSpec, trust_remote_code: bool) -> None:
        assert spec.images
        self._processor = _load_processor(spec, spec.images, trust_remote_code)
        self._options = {"return_tensors": "pt", "return_text_replacement_offsets": True} | spec.images.resize.options
        self.placeholder = self._processor.image_token
        self.token = self._processor.image_token_ids[0]

    def layout(self, size: Size) -> None:
        return None

    def process(self, picture: PIL.Image.Image) -> Processed:
        outputs = self._processor(images=[[picture]], text=[self.placeholder], **self._options)
        layout = Layout(
            text=outputs["text_replacement_offsets"][0][0]["replacement"],
            token_count=int((outputs["input_ids"] == self.token).sum()),
            grid=tuple(outputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in outputs else None,
        )
        inputs = {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        size = sum(getattr(value, "nbytes", 0) for value in inputs.values())
        return Processed(layout, size, inputs.copy)


def _load_processor(spec: PromptSpec, images: ImageSpec, trust_remote_code: bool) -> Any:
    """Returns the model's processor from transformers, with only its tokenizer and its part for images."""
    quiet_libraries()
    import transformers

    assert spec.tokenizer
    try:
        stock_class = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[images.model_type]]
        # The parts for video and audio need torchvision and more. They are given as False, which this subclass allows.
        lenient_class: Any = type(
            stock_class.__name__, (stock_class,), {"check_argument_for_proper_class": lambda *_: None}
        )
        parts: dict[str, Any] = {name: False for name in stock_class.get_attributes() if name != "image_processor"}
        with as_plain_utf8(spec.tokenizer) as folder:
            parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with as_plain_utf8(images.processor) as folder:
            processor = lenient_class.from_pretrained(folder, trust_remote_code=trust_remote_code, **parts)
        if stock_class.replace_image_token is transformers.ProcessorMixin.replace_image_token:
            raise NotImplementedError(f"{stock_class.__name__} does not say which tokens stand for an image")
    except LlmctlError:
        raise
    except Exception as error:
        message = f"llmctl cannot use the image processor of this {images.model_type} model: {summary(error)}."
        raise RequestError(message, param="messages", code="images_unsupported") from error
    return processor
