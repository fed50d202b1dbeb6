"""A real vision model, with a LoRA on its tower, projector and language model that is trained here."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoProcessor

from llmctl import Request, Sampling, Settings, open_engine
from support.cli import invoke
from support.vision import AUTO, as_openai, reference_scores, turn

NAMES = {"red": "Bob", "blue": "Ann"}


def question(colour):
    return [turn(Image.new("RGB", (90, 60), colour), "Who?")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With a processor of its own: one small tile, where the base's makes 13 large ones."""
    base = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors", "*.txt"]
    )
    small = {"longest_edge": 128}
    processor = AutoProcessor.from_pretrained(
        base, do_image_splitting=False, size=small, max_image_size=small, image_seq_len=4
    )
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "modality_projection.proj"])
    model = get_peft_model(AUTO.from_pretrained(base, dtype=torch.float32), config)
    chats = [[*question(colour), turn(name, role="assistant")] for colour, name in NAMES.items()]
    inputs = processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors="pt")
    labels = inputs["input_ids"].clone()
    labels[:, :-3] = -100
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(40):
        (loss := model(**inputs, labels=labels).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        if loss < 0.1:
            break
    folder = tmp_path_factory.mktemp("smolvlm") / "lora"
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, model.eval(), processor


@pytest.mark.slow
def test_it_answers_and_scores_as_trained(trained):
    folder, model, processor = trained
    with open_engine(Settings(adapters=(str(folder),), dtype="fp32", device="cpu")) as engine:
        for colour, name in NAMES.items():
            stream = engine.submit(
                Request(messages=as_openai(question(colour)), sampling=Sampling(temperature=0), logprobs=0)
            )
            result = stream.result()
            ids, expected = reference_scores(model, processor, question(colour), [score.id for score in result.scores])
            assert (result.text.strip(), stream.prompt.ids) == (name, ids)
            assert [score.logprob for score in result.scores] == pytest.approx(expected, abs=1e-3)


def test_text_goes_through_a_template_that_reads_only_parts(trained):
    folder, _, processor = trained
    report = json.loads(invoke("inspect-adapter", folder, "--json").stdout)
    assert report["sample_prompt"] == processor.apply_chat_template([turn("Hello")], add_generation_prompt=True)
    assert report["stop_tokens"][0] == "<end_of_utterance>" and "saved with the adapter" in report["reasons"]["images"]
