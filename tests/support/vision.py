"""Tiny random vision models with their processors, pictures to show them, and transformers + peft as the reference."""

import base64
import copy
import io
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from support.families import FAMILIES, randomise
from support.tiny import SHAPE, VOCAB, make_adapter, make_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
AUTO = AutoModelForImageTextToText
_QWEN_TOKENS = dict(
    zip(
        ("vision_start", "vision_end", "image", "video"),
        ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
        strict=True,
    )
)
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_QWEN_IDS = {f"{name}_token_id": VOCAB + n for n, name in enumerate(_QWEN_TOKENS)}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA_IDS = {"boi_token_id": VOCAB, "eoi_token_id": VOCAB + 1, "image_token_id": VOCAB + 2}
_GEMMA4_TOKENS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>", "end": "<turn|>"}
_GEMMA4_TOKENS |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64, "patch_size": 4}
_GEMMA4_PIXELS = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}


def _qwen(kind, text, sections, tower, template):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "partial_rotary_factor": 1.0}
    pixels = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 4096},
    }
    tower = _QWEN_TOWER | {"patch_size": 4} | tower
    return kind, text | {"rope_parameters": rope}, tower, _QWEN_IDS, _QWEN_TOKENS, pixels, {}, template


def _gemma4(text):
    text = text | {"vocab_size_per_layer_input": VOCAB + 8}
    return "gemma4", text, _GEMMA4_TOWER, _GEMMA_IDS, _GEMMA4_TOKENS, _GEMMA4_PIXELS, {}, "gemma4"


# By name: the type, its text half, its tower, more config, tokens, the image processor, the processor and the template.
SEEING = {
    "qwen2.5-vl": _qwen("qwen2_5_vl", {}, [2, 3, 3], {"window_size": 16, "fullatt_block_indexes": [1]}, "qwen2_5_vl"),
    "qwen3-vl": _qwen("qwen3_vl", {"head_dim": 16}, [4, 2, 2], {"deepstack_visual_indexes": [0, 1]}, "qwen3_vl"),
    "qwen3.5": _qwen("qwen3_5", FAMILIES["qwen3.5"][1], [6, 5, 5], {}, "qwen3_5_nothink"),
    "gemma3": (
        "gemma3",
        FAMILIES["gemma3"][1],
        _TOWER | {"image_size": 48, "patch_size": 4},
        {
            "mm_tokens_per_image": 36,
            "boi_token_index": VOCAB,
            "eoi_token_index": VOCAB + 1,
            "image_token_index": VOCAB + 2,
        },
        {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>", "end": "<end_of_turn>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
        "gemma3",
    ),
    "gemma4 small": _gemma4(FAMILIES["gemma4 small"][1]),
    "gemma4 large": _gemma4(FAMILIES["gemma4 large"][1] | {"use_bidirectional_attention": "vision"}),
    # Its tiles have text between them.
    "smolvlm": (
        "idefics3",
        {"pad_token_id": 0},
        _TOWER | {"image_size": 16, "patch_size": 4},
        {"image_token_id": VOCAB},
        {"image": "<image>", "fake_image": "<fake_token_around_image>", "end_of_utterance": "<end_of_utterance>"},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
        "idefics3",
    ),
}


def make_seeing(folder, name):
    torch.manual_seed(0)
    kind, text, tower, more, tokens, pixels, settings, template = copy.deepcopy(SEEING[name])
    text = SHAPE | {"vocab_size": VOCAB + 8, "max_position_embeddings": 2048} | text
    model = AUTO.from_config(AutoConfig.for_model(kind, text_config=text, vision_config=tower, **more))
    randomise(model, kind).save_pretrained(folder)
    tokenizer = make_tokenizer((TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer.bos_token, tokenizer.pad_token = "<|im_start|>", "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    config |= {f"{name}_token": text for name, text in tokens.items()}
    for file, values in {"tokenizer": config, "preprocessor": pixels, "processor": settings}.items():
        (folder / f"{file}_config.json").write_text(json.dumps(values), encoding="utf-8")
    return folder


def with_seeing_adapters(make_base, tmp_path_factory):
    """Returns a function that gives the named base, and a LoRA on it. Each pair is made once."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("seeing")
        base = make_base(folder / "base", name)
        return base, make_seeing_adapter(folder / "lora", base)

    return make


def make_seeing_adapter(folder, base, **lora):
    """On every linear layer: of the language model, the tower and the projector."""
    modules = AUTO.from_pretrained(base).named_modules()
    targets = [name for name, module in modules if isinstance(module, torch.nn.Linear) and name != "lm_head"]
    return make_adapter(folder, base, auto=AUTO, **{"target_modules": targets} | lora)


def processor_of(folder):
    """The stock one. Its part for video needs torchvision, and no image reaches that."""
    kind = transformers.PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": AutoTokenizer.from_pretrained(folder)}
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
    settings = json.loads((folder / "processor_config.json").read_bytes())
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **settings, chat_template=parts["tokenizer"].chat_template)


def reference_scores(model, processor, messages, answer_ids):
    """The prompt's ids, and each answer token's log-probability, from one pass over both."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(messages, **options))
    prompt, answer = inputs["input_ids"][0].tolist(), torch.tensor([answer_ids])
    tails = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
    tails |= dict.fromkeys(inputs.keys() & {"token_type_ids", "mm_token_type_ids"}, torch.zeros_like(answer))
    inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items()}
    with torch.no_grad():
        logprobs = model(**inputs).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return prompt, logprobs[range(len(answer_ids)), answer_ids].tolist()


def picture(seed=0, size=(40, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image, kind="PNG", **options):
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encoded(image, kind, **options)).decode()}"


def turn(*parts, role="user"):
    """A message of texts and Pillow images, as a processor takes it."""
    typed = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": typed}


def as_openai(messages):
    def part(given):
        return given if "text" in given else {"type": "image_url", "image_url": {"url": data_url(given["image"])}}

    return [message | {"content": [*map(part, message["content"])]} for message in messages]
