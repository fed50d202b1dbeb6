"""The fields that every protocol takes beside its own, as vLLM and llama.cpp name them."""

from llmctl.core.request import Json
from llmctl.wire.fields import optional, refuse
from llmctl.wire.forms import read_form

# OpenAI's, vLLM's and llama.cpp's fields that change an answer and that llmctl lacks. Unknown fields are ignored.
_REFUSED = (
    *("audio", "functions", "function_call", "web_search_options", "suffix", "chat_template", "documents"),
    *("min_tokens", "stop_token_ids", "bad_words", "allowed_token_ids", "use_beam_search", "moderation"),
    *("truncate_prompt_tokens", "include_stop_str_in_output", "prompt_logprobs", "prompt_embeds"),
    *("guided_grammar", "guided_whitespace_pattern", "structural_tag", "grammar", "lora"),
)


def read_extensions(body: Json, schema: Json | None) -> Json:
    """Returns the fields of a Request that a body's extensions set, and refuses those that llmctl cannot honour.

    `schema` is what the protocol's own field asks for.
    """
    refuse(body, *_REFUSED)
    return {
        **read_form(body, schema),
        "skip_special_tokens": optional(body, "skip_special_tokens", bool),
        "confidence": optional(body, "confidence", bool, default=False),
        "cache_salt": optional(body, "cache_salt", str),
    }
