"""A real vision model, with a LoRA on its tower, projector and language model that is trained here."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from llmctl import Request, Sampling, Settings, open_engine
from support.cli import invoke
from support.towers import error, finish, open_tower, placed, reference_features
from support.vision import AUTO, as_openai, reference_scores, turn

pytestmark = pytest.mark.slow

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


def test_the_towers_usual_arithmetic_keeps_the_scores_of_a_whole_tile(trained):
    folder, model, _ = trained
    base = Path(model.name_or_path)
    processor = AutoProcessor.from_pretrained(base, do_image_splitting=False)
    picture = Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 40).convert("RGB")
    ImageDraw.Draw(picture).text((30, 30), "OPEN 24 HOURS", "red", font_size=60)
    chat = [
        turn(picture, "Describe it."),
        turn("A black shape on grey, under a sign in red letters.", role="assistant"),
    ]
    inputs = dict(processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt"))
    features = finish(open_tower(base, folder, dtype="auto").encode(placed(inputs), folder.name))[0]
    expected = reference_features(model, inputs)[0]

    def logprobs(image_embeddings):
        ids = inputs["input_ids"]
        embeddings = model.get_input_embeddings()(ids)
        is_image = ids == model.config.image_token_id
        embeddings[is_image] = torch.from_numpy(image_embeddings)
        after_image = int(is_image[0].nonzero()[-1]) + 1
        return model(inputs_embeds=embeddings).logits[0, after_image:].log_softmax(-1)

    with torch.no_grad():
        divergence = torch.kl_div(logprobs(features), logprobs(expected), 0, log_target=True).sum(-1).mean()
    assert error(features, expected) < 0.02
    assert divergence < 2e-4  # A tenth of what the whole model is allowed.
