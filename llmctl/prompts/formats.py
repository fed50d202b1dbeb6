"""The built-in prompt formats, under the names that trainers give them. Each one compiles to a Jinja template."""

import json
import re
from dataclasses import dataclass, replace

# These texts are part of what models were trained on, so not a character may change.
_HELPFUL = "You are a helpful assistant."
_QWEN = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_SMOLLM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
_INTERN = (
    "You are an AI assistant whose name is InternLM (书生·浦语).\n"
    "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory "
    "(上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
    "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as "
    "English and 中文."
)
_LLAMA2 = (
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while being safe. "
    "Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or illegal content. "
    "Please ensure that your responses are socially unbiased and positive in nature.\n\n"
    "If a question does not make any sense, or is not factually coherent, explain why instead of answering something "
    "not correct. If you don't know the answer to a question, please don't share false information."
)
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = _ALPACA.format(", paired with an input that provides further context")
_TOOLS_OPEN = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>"
)
_TOOLS_CLOSE = (
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
    "</tool_call>"
)

USUAL_BOS = '(bos_token if add_bos_token else "")'  # Only where the tokenizer starts plain text with one.
_SLOTS = {
    "{text}": "text",
    "{bos}": "bos_token",
    "{eos}": "eos_token",
    "{usual_bos}": USUAL_BOS,
    "{today}": 'strftime_now("%d %b %Y")',
}


@dataclass(frozen=True, kw_only=True)
class Format:
    """The pieces of a conversation. Each may hold the slots above."""

    start: str = ""
    system: str
    user: str
    opener: str = ""  # Begins an assistant's turn, and so ends the prompt.
    answer: str = "{text}{eos}"
    stops: tuple[str, ...] = ()  # Beside the tokenizer's EOS.
    default_system: str = ""
    always_system: bool = False  # The system turn is written even when empty.
    system_in_user: bool = False  # The system text opens the first user turn.
    input_section: bool = False  # An Alpaca row's input has a heading of its own.
    tools: bool = False  # In the Qwen/Hermes form.
    thinking: str | None = None  # What follows the opener while thinking is on; None if there is no switch.
    trim: bool = False  # Whitespace around an answer belongs to the format.

    @property
    def template(self) -> str:
        lines = [*self._head(), "for message in turns", *self._turn(), "endfor"]
        lines += ["if add_generation_prompt", _write(self.opener)]
        if self.thinking is not None:
            lines += ["if enable_thinking is false", _write("<think>\n\n</think>\n\n"), "else"]
            lines += [_write(self.thinking), "endif"]
        return "\n".join(line if line.startswith("{{") else f"{{%- {line} -%}}" for line in [*lines, "endif"])

    def _head(self) -> list[str]:
        default = _join(self.default_system)
        if self.input_section:
            default = f"({_join(_ALPACA_INPUT)} if messages[0].alpaca and messages[0].alpaca.input else {default})"
        lines = [
            'set given = messages[0].role == "system"',
            "set turns = messages[1:] if given else messages",
            f"set text = messages[0].content if given else {default}",
        ]
        if self.tools:
            listed = f'{_join(_TOOLS_OPEN)} ~ "\\n" ~ tools | map("tojson") | join("\\n") ~ {_join(_TOOLS_CLOSE)}'
            lines += ["if tools", f'set text = (text ~ "\\n\\n" if text else "") ~ {listed}', "endif"]
        lines += [f'set system = ({_join(self.system)}) if {"true" if self.always_system else "text"} else ""']
        return [*lines, _write(self.start), *([] if self.system_in_user else ["{{- system -}}"])]

    def _turn(self) -> list[str]:
        lines = ['set text = message.content or ""', 'if message.role == "user"']
        if self.input_section:
            row = 'message.alpaca.instruction ~ "\\n\\n### Input:\\n" ~ message.alpaca.input'
            lines += ["if message.alpaca and message.alpaca.input", f"set text = {row}", "endif"]
        if self.system_in_user:
            lines += ["set text = system ~ text if loop.first else text"]
        lines += [_write(self.user), 'elif message.role == "assistant"', _write(self.opener)]
        before, after = self.answer.split("{text}")
        lines += [_write(before + "{text}"), *(_CALLS if self.tools else []), _write(after)]
        if not self.system_in_user:
            lines += ['elif message.role == "system"', _write(self.system)]
        if self.tools:
            before, after = self.user.split("{text}")
            lines += ['elif message.role == "tool"', 'if loop.previtem and loop.previtem.role == "tool"', _write("\n")]
            lines += ["else", _write(before), "endif", _write("<tool_response>\n{text}\n</tool_response>")]
            lines += ['if loop.last or loop.nextitem.role != "tool"', _write(after), "endif"]
        return [*lines, "endif"]


_CALLS = [
    "for call in message.tool_calls or []",
    r'{{- ("\n" if text or not loop.first else "") ~ "<tool_call>\n" -}}',
    r'{{- {"name": call.function.name, "arguments": call.function.arguments} | tojson ~ "\n</tool_call>" -}}',
    "endfor",
]


def literal(text: str) -> str:
    """Text as a Jinja string."""
    return json.dumps(text, ensure_ascii=False)


def _join(piece: str) -> str:
    """A piece as a Jinja expression."""
    parts = re.split("(" + "|".join(map(re.escape, _SLOTS)) + ")", piece)
    return " ~ ".join(_SLOTS.get(part) or literal(part) for part in parts if part) or '""'


def _write(piece: str) -> str:
    return "{{- " + _join(piece) + " -}}"


def _tagged(head: str, end: str, gap: str = "", assistant: str = "assistant") -> Format:
    """A format whose turns differ only in the role's name."""
    return Format(
        system=head.format("system") + "{text}" + end + gap,
        user=head.format("user") + "{text}" + end + gap,
        opener=head.format(assistant),
        answer="{text}" + end + gap,
        stops=(end,),
    )


_chatml = replace(_tagged("<|im_start|>{}\n", "<|im_end|>", "\n"), tools=True)
_llama2 = Format(
    system="<<SYS>>\n{text}\n<</SYS>>\n\n",
    user="{bos}[INST] {text} [/INST]",
    answer=" {text}{eos}",
    system_in_user=True,
    trim=True,
)
_llama3 = replace(
    _tagged("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    start="{bos}",
    stops=("<|eot_id|>", "<|eom_id|>"),
)
_dated = _llama3.system.replace("{text}", "Cutting Knowledge Date: December 2023\nToday Date: {today}\n\n{text}")
_mistral = replace(_llama2, start="{bos}", system="{text}\n\n", user="[INST] {text}[/INST]")
_ministral = replace(_mistral, user="[INST]{text}[/INST]", answer="{text}{eos}")
_gemma_turns = replace(_tagged("<start_of_turn>{}\n", "<end_of_turn>", "\n", "model"), start="{bos}")
_gemma4 = replace(_tagged("<|turn>{}\n", "<turn|>", "\n", "model"), start="{bos}")
_deepseek = Format(start="{bos}", system="{text}", user="<｜User｜>{text}", opener="<｜Assistant｜>")
_alpaca = Format(
    system="{text}\n\n",
    user="### Instruction:\n{text}\n\n",
    opener="### Response:\n",
    answer="{text}{eos}\n\n",
    default_system=_ALPACA.format(""),
)
_vicuna = Format(
    system="{text} ", user="USER: {text} ", opener="ASSISTANT:", answer=" {text}{eos}", default_system=_VICUNA
)
_empty = Format(system="{text}", user="{text}")

# Aliases share a row. Where trainers disagree, the name means what it does in LLaMA-Factory.
_GENERAL = {
    "chatml yi smollm qwen3_nothink qwen3_nothinking": _chatml,
    "qwen qwen2_5 qwen_25": replace(_chatml, default_system=_QWEN),
    "qwen2_vl": replace(_chatml, default_system=_HELPFUL),
    "qwen3 qwen3_5": replace(_chatml, thinking=""),
    "qwen3_thinking": replace(_chatml, thinking="<think>\n"),
    "smollm2": replace(_chatml, default_system=_SMOLLM),
    "intern2": replace(_chatml, start="{bos}", default_system=_INTERN, tools=False),
    "alpaca": replace(_alpaca, start="{usual_bos}", input_section=True),
    "markers": replace(
        _tagged("<|{}|>\n", "", "\n"),
        start="{usual_bos}",
        stops=("<|user|>", "<|system|>", "<|assistant|>"),
        trim=True,
    ),
    "vicuna": replace(_vicuna, start="{usual_bos}"),
    "llama2": _llama2,
    "llama2_zh": replace(_llama2, default_system="You are a helpful assistant. 你是一个乐于助人的助手。"),
    "llama": replace(_llama2, default_system=_LLAMA2),
    "llama3": _llama3,
    "llama3_2": replace(_llama3, system=_dated, always_system=True),
    "mistral": _mistral,
    "ministral mistral_nemo": _ministral,
    "mistral_small mistral_2501": replace(
        _ministral, system="[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", system_in_user=False
    ),
    "gemma gemma2 gemma3 gemma3_text": replace(_gemma_turns, system="{text}\n\n", system_in_user=True),
    "gemma4": replace(_gemma4, default_system=_HELPFUL),
    "phi phi3 phi_3 phi_35": _tagged("<|{}|>\n", "<|end|>", "\n"),
    "phi4_mini": _tagged("<|{}|>", "<|end|>"),
    "phi4": _tagged("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "glm4 chatglm4": Format(
        start="[gMASK]<sop>",
        system="<|system|>\n{text}",
        user="<|user|>\n{text}",
        opener="<|assistant|>",
        answer="\n{text}",
        stops=("<|user|>", "<|observation|>"),
        trim=True,
    ),
    "deepseek3 deepseek_v2_5 deepseek_v3": _deepseek,
    "deepseekr1": replace(_deepseek, thinking=""),
    "deepseek_r1": replace(_deepseek, thinking="<think>\n"),
    "default": Format(
        system="System: {text}{eos}\n", user="Human: {text}{eos}\n", opener="Assistant:", answer="{text}{eos}\n"
    ),
    "empty dummy": _empty,
    "fewshot": replace(_empty, answer="{text}\n\n"),
    "pretrain": replace(_empty, start="{bos}", system="{text}\n\n"),
}
FORMATS = {name: form for aliases, form in _GENERAL.items() for name in aliases.split()} | {
    "llamafactory:alpaca": _alpaca,
    "llamafactory:vicuna": _vicuna,
    "swift:qwen": _GENERAL["qwen2_vl"],
    "swift:gemma": _gemma_turns,
    "swift:gemma4": _gemma4,
    "swift:default": Format(
        start="{usual_bos}",
        system="{text}\n\n",
        user="### Human:\n{text}\n\n",
        opener="### Assistant:\n",
        answer="{text}\n\n",
        default_system=_HELPFUL,
    ),
}


def names() -> list[str]:
    """Every name that --template takes."""
    return list(FORMATS)


def find(name: str, trainer: str | None = None) -> str | None:
    """The key in FORMATS of what `name` means to that trainer, however either is spelled."""
    name = name.strip().lower()
    family = re.sub(r"^ms|[^a-z]", "", (trainer or "").lower())
    return next((key for key in (f"{family}:{name}", name) if key in FORMATS), None)
