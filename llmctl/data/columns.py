"""The names under which trainers and data sets keep prompts, answers and settings. Earlier names win."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import lru_cache

from llmctl.core.request import Sampling
from llmctl.core.training import PLACE

CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("instruction", "prompt", "query", "question", "problem", "input", "问题", "指令")
# A text to label or to sum up, which is the prompt if the row has no question.
PASSAGE = ("text", "inputs", "sql_prompt", "sentence", "review", "文本")
PROMPT = (*CONVERSATION, "turns", *QUESTION, *PASSAGE)
SYSTEM = ("system", "system_prompt", "system_message")
# An answer that a model is trained to write.
WRITTEN = ("completion", "output", "response")
_ANSWER = (*WRITTEN, "answer", "target", "solution", "chosen", "reference", "answers", "targets")
REFERENCE = (*_ANSWER, "label_text", "label", "答案", "回答", "outputs", "answerkey", "ground_truth", "sql", "标签")
# These are references only beside a passage. Beside a question, they describe the question.
OF_PASSAGE = ("labels", "summary", "intent", "sentiment", "category", "class", "类别", "摘要")
# What a head is trained to give, and the pairs of texts that one may read.
LABEL = ("label", "labels", "label_text", "score", "intent", "sentiment", "category", "class", "标签", "类别")
PAIRS = [("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"), ("question", "sentence")]
PAIRS += [("text1", "text2"), ("text", "text_pair"), ("text_a", "text_b"), ("query", "passage"), ("query", "document")]
NESTED_REFERENCE = ("ground_truth", "answer", "reference", "target", "solution")  # Inside another column.
# A text that a question is about. How training wrote it into the prompt is not known.
BACKGROUND = ("context", "contexts", "passage", "document", "documents", "article", "evidence", "schema", "sql_context")
BARE_QUESTION = ("query", "question", "problem", "问题", "sql_prompt")  # Unlike a "prompt", it may need such a text.
# What a question cannot be answered without.
BESIDE_QUESTION = (*QUESTION, *BACKGROUND, "choices", "options", "选项", "a", "functions")
# Whatever may become a part of a prompt.
OF_PROMPT = (*PROMPT, *SYSTEM, "context")
IMAGES = ("images", "image")
OTHER_MEDIA = ("video", "videos", "audio", "audios")
# The field of Sampling that each name sets.
SAMPLING = {each.name: each.name for each in fields(Sampling)}
SAMPLING |= {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# In a table's header, these names get their usual spelling, which a batch's lines then have. Do not add to the set: the
# lines that users have stored would no longer match their rows.
KNOWN = {*CONVERSATION, "turns", *QUESTION, "text", *_ANSWER, "label", "答案", "回答", *SAMPLING}
KNOWN |= {"system", "history", "context", "tools", "rejected", "adapter", "model"}


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Returns a name without regard to its case and spacing: " Max Tokens" is max_tokens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Chosen:
    """The keys that the user chose with --prompt-field and --reference-field. `prompt` may be a text with {names}."""

    prompt: str | None = None
    reference: str | None = None
    # Only rows for a head have these: the texts with {names} that it may have read, the likeliest first.
    head_prompts: tuple[str, ...] | None = field(default=None, compare=False)

    def for_keys(self, keys: Iterable[str]) -> "Chosen":
        """Returns the choice for a row with these keys. Unless the user chose, a head gets the columns that it read."""
        if self.prompt or self.head_prompts is None:
            return self
        names = set(map(plain, keys))
        is_bare_text = next((name for name in PROMPT if name in names), None) == "text" and "chosen" not in names
        for prompt in (*self.head_prompts, "text") if is_bare_text else self.head_prompts:
            read = set(map(plain, Chosen(prompt).prompt_names))
            if read <= names:
                return Chosen(prompt, self.reference or next((name for name in LABEL if name in names - read), None))
        return self

    @property
    def is_template(self) -> bool:
        return bool(PLACE.search(self.prompt or ""))

    @property
    def prompt_names(self) -> list[str]:
        """The keys that --prompt-field names."""
        if not self.prompt:
            return []
        return PLACE.findall(self.prompt) or [self.prompt]


UNCHOSEN = Chosen()
