import re
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from llmctl.core.errors import RequestError
from llmctl.core.request import Request
from llmctl.prompts import formats, sample
from support.prompting import chat, joined, make_prompter, read, record_of

CHAT = [("system", "S"), "Q", ("assistant", "A"), "R"]
S3 = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
LLAMA3 = "<|start_header_id|>{}<|end_header_id|>\n\n"
EXPECTED = {
    "chatml yi smollm qwen qwen2_vl qwen2_5 qwen3 qwen3_nothink qwen3_nothinking qwen3_5 smollm2": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
        "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
    ),
    "llama3": f"<s>{LLAMA3}S<|eot_id|>{LLAMA3}Q<|eot_id|>{LLAMA3}A<|eot_id|>{LLAMA3}R<|eot_id|>{LLAMA3}".format(
        "system", "user", "assistant", "user", "assistant"
    ),
    "llama llama2 llama2_zh": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A</s><s>[INST] R [/INST]",
    "mistral": "<s>[INST] S\n\nQ[/INST] A</s>[INST] R[/INST]",
    "ministral mistral_nemo": "<s>[INST]S\n\nQ[/INST]A</s>[INST]R[/INST]",
    "mistral_small mistral_2501": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]A</s>[INST]R[/INST]",
    "gemma gemma2 gemma3 gemma3_text": (
        "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n"
    ),
    "gemma4": (
        "<s><|turn>system\n<|think|>S<turn|>\n<|turn>user\nQ<turn|>\n<|turn>model\nA<turn|>\n"
        "<|turn>user\nR<turn|>\n<|turn>model\n"
    ),
    "phi phi3": (
        "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nR<|end|>\n<|assistant|>\n"
    ),
    "phi4_mini": "<|system|>S<|end|><|user|>Q<|end|><|assistant|>A<|end|><|user|>R<|end|><|assistant|>",
    "phi4": (
        "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>Q<|im_end|><|im_start|>assistant<|im_sep|>"
        "A<|im_end|><|im_start|>user<|im_sep|>R<|im_end|><|im_start|>assistant<|im_sep|>"
    ),
    "glm4 chatglm4": "[gMASK]<sop><|system|>\nS<|user|>\nQ<|assistant|>\nA<|user|>\nR<|assistant|>",
    "deepseek3 deepseekr1 deepseek_v2_5": "<s>S<｜User｜>Q<｜Assistant｜>A</s><｜User｜>R<｜Assistant｜>",
    "alpaca": "S\n\n### Instruction:\nQ\n\n### Response:\nA</s>\n\n### Instruction:\nR\n\n### Response:\n",
    "vicuna": "S USER: Q ASSISTANT: A</s>USER: R ASSISTANT:",
    "markers": "<|system|>\nS\n<|user|>\nQ\n<|assistant|>\nA\n<|user|>\nR\n<|assistant|>\n",
    "default": "System: S</s>\nHuman: Q</s>\nAssistant:A</s>\nHuman: R</s>\nAssistant:",
    "empty dummy": "SQA</s>R",
    "fewshot": "SQA\n\nR",
}


@pytest.mark.parametrize("names", EXPECTED)
def test_a_conversation_in_each_format(byte_level, names):
    prompter = make_prompter(byte_level)
    for name in names.split():
        assert prompter.render(chat(*CHAT, template=name)).text == EXPECTED[names], name


@pytest.mark.parametrize(
    ("trainer", "name", "start"),
    [
        ("LLaMA-Factory", "qwen", "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful"),
        ("ms-swift", "qwen", "<|im_start|>system\nYou are a helpful assistant.<|im_end|>"),
        ("swift", "qwen2_5", "<|im_start|>system\nYou are Qwen"),
        ("llamafactory", "qwen3", "<|im_start|>user\nQ"),
        ("llamafactory", "default", "Human: Q</s>\nAssistant:"),
        ("swift", "default", "You are a helpful assistant.\n\n### Human:\nQ\n\n### Assistant:\n"),
        ("llamafactory", "alpaca", f"{S3}\n\n### Instruction:\nQ\n\n### Response:\n"),
        ("llamafactory", "intern2", "<s><|im_start|>system\nYou are an AI assistant whose name is InternLM"),
        ("swift", "llama3_2", "<|begin_of_text|>" + LLAMA3.format("system") + "Cutting Knowledge Date: December 2023"),
    ],
)
def test_a_name_means_what_its_trainer_means(byte_level, trainer, name, start):
    prompter = make_prompter(byte_level, record_of(trainer=trainer, template=name))
    assert prompter.render(chat("Q")).text.startswith(start)


def test_an_empty_system_prompt_removes_a_formats_default(byte_level):
    assert make_prompter(byte_level, template="vicuna", system="").render(chat("Q")).text == "USER: Q ASSISTANT:"


def test_only_some_alpacas_give_input_a_section(byte_level):
    request = chat({"role": "user", "content": "Add\n1 2", "alpaca": {"instruction": "Add", "input": "1 2"}})
    system = S3.replace("task", "task, paired with an input that provides further context")
    texts = [
        make_prompter(byte_level, record_of(trainer=trainer, template="alpaca")).render(request).text
        for trainer in ("axolotl", "llamafactory")
    ]
    assert texts == [
        f"{system}\n\n### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n",
        f"{S3}\n\n### Instruction:\nAdd\n1 2\n\n### Response:\n",
    ]


def test_transformers_gives_the_same_ids_from_every_plain_format(either):
    theirs, request = AutoTokenizer.from_pretrained(either), chat(*CHAT)
    for name in formats.candidates():
        prompter = make_prompter(either, template=name)
        options = {"chat_template": prompter.info()["chat_template"], "add_generation_prompt": True}
        assert prompter.render(request).ids == theirs.apply_chat_template(request.messages, **options)["input_ids"]


@pytest.mark.parametrize("name", ["llama3", "alpaca", "markers", "pretrain"])
def test_there_is_one_bos(sentencepiece, name):
    prompter = make_prompter(sentencepiece, template=name)
    for request in (chat("Hello"), Request(prompt="Hello"), Request(prompt="<s>Hello")):
        ids = prompter.render(request).ids
        assert (ids[0], ids.count(ids[0])) == (prompter.tokenizer.bos_id, 1)
    assert sample(prompter.spec) == prompter.render(chat("Hello")).text


def test_a_minimind_pretrain_checkpoint_gets_bos_and_raw_text(corpus):
    folder = corpus / "minimind" / "v3"
    prompter = make_prompter(folder, record_of(template="pretrain"))
    expected = AutoTokenizer.from_pretrained(folder).encode("<|im_start|>天空是")
    assert prompter.render(chat("天空是")).ids == prompter.render(Request(prompt="天空是")).ids == expected


@pytest.mark.parametrize("prompt", ["", [], [-1], [1.5], [True], [2**40]])
def test_a_bad_raw_prompt_is_refused(byte_level, prompt):
    with pytest.raises(RequestError) as caught:
        make_prompter(byte_level).render(Request(prompt=prompt))
    assert caught.value.param == "prompt"


def test_token_ids_are_used_as_given(sentencepiece):
    assert make_prompter(sentencepiece).render(Request(prompt=[300, 301])).ids == [300, 301]


def test_a_requests_format_brings_its_own_stops(byte_level):
    prompter = make_prompter(byte_level, template="chatml")
    ids = prompter.encode("Yes<|user|>no<|im_end|>more")
    assert joined(read(prompter, chat("Q"), ids)[0]) == [("text", "Yes<|user|>no")]
    assert joined(read(prompter, chat("Q", template="markers"), ids)[0]) == [("text", "Yes")]
    with pytest.raises(RequestError) as caught:
        prompter.render(chat("Q", template="{{ 1 }}"))
    assert (caught.value.code, caught.value.param) == ("invalid_value", "template")


@pytest.mark.parametrize(
    ("name", "tail"),
    [
        ("chatml", "the end<|im_end|>"),
        ("llama2", " the end</s>"),
        ("vicuna", " the end</s>"),
        ("alpaca", "the end</s>"),
        ("markers", "the end"),
        ("glm4", "\nthe end"),
    ],
)
def test_a_reference_is_tokenised_as_in_training(either, name, tail):
    prompt = make_prompter(either, template=name).render(chat("Hello", reference="the end"))
    whole = AutoTokenizer.from_pretrained(either).encode(prompt.text + tail, add_special_tokens=False)
    assert prompt.ids + prompt.reference_ids == whole


def test_a_reference_matches_a_real_templates_training_text(smol):
    theirs, request = AutoTokenizer.from_pretrained(smol), chat("Hi", reference="Hello, 世界.")
    prompt = make_prompter(smol).render(request)
    whole = theirs.apply_chat_template([*request.messages, {"role": "assistant", "content": request.reference}])
    assert prompt.ids + prompt.reference_ids + theirs.encode("\n") == whole["input_ids"]
    assert make_prompter(smol).render(replace(request, reference="")).reference_ids == [theirs.eos_token_id]


def test_a_reference_that_would_merge_with_its_prompt_keeps_its_own_tokens(either):
    prompter = make_prompter(either)
    prompt = prompter.render(Request(prompt="the wea", reference="ther"))
    assert re.fullmatch(r"(<s> )?the weather</s>", prompter.decode(prompt.ids + prompt.reference_ids))
