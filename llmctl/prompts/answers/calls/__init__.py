"""Tool calls, with a file for each format. Whatever is not a whole, valid call stays text."""

from llmctl.prompts.answers.calls import gemma, glm, granite, harmony, hermes, lfm, llama, mistral, qwen_xml, react
from llmctl.prompts.answers.calls.base import CallFormat

# An answer is read in every format, since an adapter may have learnt another than the one that its template shows.
# `taught_by` takes the first format whose sign it finds, so the more particular signs come first.
FORMATS = (
    harmony.FORMAT,
    gemma.FORMAT,
    gemma.WRAPPED,
    glm.ON_ONE_LINE,
    glm.ON_LINES,
    qwen_xml.FORMAT,
    mistral.NAMED,
    mistral.LISTED,
    granite.FORMAT,
    lfm.FORMAT,
    hermes.FORMAT,
    llama.FORMAT,
    llama.WITHOUT_IPYTHON,
    react.FORMAT,
    glm.UNTAGGED,
)


def taught_by(template: str) -> CallFormat:
    """Returns the format that a chat template shows to the model, or Hermes' if it shows none."""
    return next((form for form in FORMATS if form.sign in template), hermes.FORMAT)
