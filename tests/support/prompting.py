"""Small tokenizer folders of each family, and ways to drive a Prompter with no model."""

import json
from itertools import groupby

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from llmctl.core.events import Reasoning, Text, ToolCall
from llmctl.core.facts import Fact
from llmctl.core.request import Request
from llmctl.core.training import TrainingRecord
from llmctl.prompts.choose import choose_prompt
from llmctl.prompts.prompter import Prompter
from llmctl.settings.intent import LoadSettings

SAMPLE = ['Hello there, the weather is fine. {"name": "city", "arguments": {}} <|user|> stop. the end\n\n'] * 4
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather <in> 城市.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "maximum": 9}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def write_byte_level(folder, template=None, specials=(), **config):
    """As in Qwen: no BOS, and reasoning and tool tags that are added tokens but not special ones."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(SAMPLE, trainer)
    backend.add_special_tokens([*SPECIALS, *specials])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.enable_truncation(4)  # As a trainer leaves it.
    return _write(folder, backend, template, {"tokenizer_class": "PreTrainedTokenizerFast"} | config)


def write_sentencepiece(folder, template=None, **config):
    """As in Llama 2: a BOS, a space before the first word, and bytes for rare characters."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([text.strip() for text in SAMPLE], trainers.BpeTrainer(show_progress=False))
    model = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", *SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in SPECIALS])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", vocab["<s>"])])
    return _write(folder, backend, template, {"tokenizer_class": "LlamaTokenizer"} | config)


def _write(folder, backend, template, config):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def record_of(source="train.yaml", trainer=None, system=None, thinking=None, **template):
    """A record of training that has these facts, and a template with the other settings."""
    facts = {"trainer": trainer, "system": system, "thinking": thinking, "template": template or None}
    return TrainingRecord(
        **{name: Fact(value, "recorded", source) for name, value in facts.items() if value is not None}
    )


def make_prompter(folder, record=None, **settings):
    spec, _, problems = choose_prompt(LoadSettings(**settings), None, folder, record)
    assert not [problem for problem in problems if problem.severity == "error"], problems
    return Prompter(spec, settings.get("trust_remote_code", False))


def chat(*turns, **fields):
    """A request from ("role", "text") pairs, bare user texts, or whole messages."""
    pairs = [("user", turn) if isinstance(turn, str) else turn for turn in turns]
    messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in pairs]
    return Request(messages=messages, **fields)


def read(prompter, request, ids):
    """The events of an answer made of these ids, and its reader."""
    reader, events = prompter.reader(request, prompter.render(request), request.sampling), []
    for token in ids:
        events += reader.push(token)
        if reader.finished:
            break
    return events + reader.close(), reader


def joined(events):
    """Events as (kind, value) pairs with neighbouring texts joined, and without the calls' random ids."""
    result = []
    for kind, group in groupby(events, type):
        if kind is ToolCall:
            result += [(call.name, json.loads(call.arguments)) for call in group]
        else:
            texts = [event.text for event in group]
            assert all(texts)
            result.append(({Text: "text", Reasoning: "reasoning"}[kind], "".join(texts)))
    return result


def babble(prompter, request, seed):
    constraint, random = prompter.constraint(request, prompter.render(request)), np.random.default_rng(seed)

    def tokens():
        for _ in range(3000):
            yield (token := int(random.choice(np.flatnonzero(constraint.allowed()))))
            constraint.accept(token)

    events, reader = read(prompter, request, tokens())
    assert reader.finished
    return joined(events)


def accepts(prompter, request, text):
    """Whether any tokens that spell the text, and then end the turn, are allowed."""
    constraint, rest = prompter.constraint(request, prompter.render(request)), text.encode()
    while rest:
        fitting = [t for t in np.flatnonzero(constraint.allowed()).tolist() if rest.startswith(prompter.piece(t))]
        if not fitting:
            return False
        token = max(fitting, key=lambda token: len(prompter.piece(token)))
        constraint.accept(token)
        rest = rest.removeprefix(prompter.piece(token))
    return bool(constraint.allowed()[prompter.tokenizer.eos_id])
