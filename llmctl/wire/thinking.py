"""Reads whether a model is to think, and how hard, in the spellings of each provider's API."""

from llmctl.core.request import Json
from llmctl.prompts.messages import THINKING_SWITCHES
from llmctl.wire.fields import field_path, optional

_KWARGS = "chat_template_kwargs"
# Each of these fields holds a switch, an effort, or an object of them. Anthropic, DeepSeek and GLM use "thinking",
# Ollama uses "think", and Responses and OpenRouter use "reasoning".
_MIXED_FIELDS = ("thinking", "think", "reasoning")
_SWITCH_WORDS = {"on": True, "enabled": True, "true": True, "off": False, "disabled": False, "false": False}
_BUDGETS = ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget")


def read_thinking(body: Json) -> Json:
    """Returns a Request's `thinking`, `reasoning_effort` and `template_args`.

    A switch decides whether the model thinks. With no switch an effort does, and with neither a budget does.
    """
    variables = optional(body, _KWARGS, dict, default={})
    gathered = _ThinkingFields()
    for name in THINKING_SWITCHES:
        gathered.add_switch(optional(variables, name, bool, at=_KWARGS))
    gathered.add_switch(optional(body, "enable_thinking", bool))
    gathered.add_switch(optional(body, "open_thinking", bool))
    gathered.add_effort(optional(body, "reasoning_effort", str))
    for name in _BUDGETS:
        gathered.add_budget(optional(body, name, int))
    for name in _MIXED_FIELDS:
        _read_mixed_field(body, name, gathered)
    _read_gemini_config(body, gathered)

    template_args = {name: value for name, value in variables.items() if name not in THINKING_SWITCHES}
    if gathered.budget:
        template_args.setdefault("thinking_budget", gathered.budget)
    # Anthropic's effort is for the whole answer, so it does not turn thinking on.
    output_config = optional(body, "output_config", dict, default={})
    output_effort = optional(output_config, "effort", str, at="output_config")
    return {
        "thinking": gathered.thinks(),
        "reasoning_effort": gathered.effort or output_effort,
        "template_args": template_args or None,
    }


class _ThinkingFields:
    """Gathers what the fields of one body say about thinking. Of efforts and of budgets, the first one counts."""

    def __init__(self) -> None:
        self.switches: list[bool] = []
        self.effort: str | None = None
        self.budget: int | None = None

    def add_switch(self, is_on: bool | None) -> None:
        if is_on is not None:
            self.switches.append(is_on)

    def add_effort(self, effort: str | None) -> None:
        if effort and self.effort is None:
            self.effort = effort.lower()

    def add_budget(self, tokens: int | None) -> None:
        """Keeps the first budget. A negative one is ignored, since it leaves the decision to the model."""
        if tokens is not None and tokens >= 0 and self.budget is None:
            self.budget = tokens

    def thinks(self) -> bool | None:
        if self.switches:
            return any(self.switches)
        if self.effort is not None:
            return self.effort != "none"
        return None if self.budget is None else self.budget > 0


def _read_mixed_field(body: Json, name: str, gathered: _ThinkingFields) -> None:
    value = optional(body, name, dict, bool, str)
    if isinstance(value, bool):
        gathered.add_switch(value)
    elif isinstance(value, str) and value in _SWITCH_WORDS:
        gathered.add_switch(_SWITCH_WORDS[value])
    elif isinstance(value, str):
        gathered.add_effort(value)
    elif value:
        kind = optional(value, "type", str, at=name)
        gathered.add_switch(None if kind is None else kind != "disabled")
        gathered.add_switch(optional(value, "enabled", bool, at=name))
        gathered.add_effort(optional(value, "effort", str, at=name))
        gathered.add_budget(optional(value, "budget_tokens", int, at=name))
        gathered.add_budget(optional(value, "max_tokens", int, at=name))


def _read_gemini_config(body: Json, gathered: _ThinkingFields) -> None:
    config = body
    at = ""
    for key in ("extra_body", "google", "thinking_config"):
        config = optional(config, key, dict, at=at, default={})
        at = field_path(at, key)
    gathered.add_effort(optional(config, "thinking_level", str, at=at))
    gathered.add_budget(optional(config, "thinking_budget", int, at=at))
