"""Makes a chat template place images in llama.cpp as it did in training.

llama.cpp gives a template no image parts. It puts a marker into the message's text, and later replaces that marker
with the image and the tokens that open and close it. A marker has a random middle, so the template has to find it.
"""

from llmctl.export.gguf.vision.projectors import Projector
from llmctl.export.prompt import ExportPrompting
from llmctl.prompts import jinja
from llmctl.prompts.formats import FORMATS
from llmctl.prompts.formats.compiler import literal
from llmctl.prompts.messages import IMAGE
from llmctl.prompts.reshape import in_parts

MARKER_START = "<__media_"
MARKER_END = "_>"
_START = literal(MARKER_START)
_END = literal(MARKER_END)
_PROBE_CHATS = [
    [{"role": "user", "content": f"{IMAGE} one "}],
    [jinja.SYSTEM, {"role": "user", "content": f" one {IMAGE}{IMAGE} two {IMAGE}"}],
]


def _marker_in(text: str) -> str:
    """Returns a Jinja expression for the marker in the variable `text`, which must hold one."""
    return f"{_START} ~ {text}.split({_START})[1].split({_END})[0] ~ {_END}"


# llama.cpp gives a message with images as one text. It wraps that in a list if the template seems to want one.
_READ_TEXT = [
    "set text = message.content",
    "set text = text[0].text if text and text is not string and text | length == 1 else text",
]
# If a chat has images, this cuts the system's and the user's texts into the parts that a processor's template reads.
_MARKERS_INTO_PARTS = [
    "for message in messages",
    *_READ_TEXT,
    f"if text is string and {_START} in text",
    f"set pictures.marker = {_marker_in('text')}",
    "endif",
    "endfor",
    "for message in messages",
    *_READ_TEXT,
    "set pictures.parts = []",
    'if pictures.marker and message.role in ["system", "user"] and text is string',
    "for piece in text.split(pictures.marker)",
    'set pictures.parts = pictures.parts + ([] if loop.first else [{"type": "image"}])',
    'set pictures.parts = pictures.parts + ([{"type": "text", "text": piece}] if piece else [])',
    "endfor",
    "endif",
    'set as_parts = {"role": message.role, "content": pictures.parts} if pictures.parts else message',
    "set pictures.messages = pictures.messages + [as_parts]",
    "endfor",
    "set messages = pictures.messages",
]


def template_with_images(prompting: ExportPrompting, projector: Projector) -> str:
    """Returns the template for llama.cpp. It is the usual one, if that already puts markers where images belong."""
    usual = prompting.template(for_llama_cpp=True)
    needs_parts = _needs_parts(prompting, usual, projector.placeholder)
    if not needs_parts and not projector.padding:
        return usual
    before = ['set pictures = namespace(marker="", messages=[], parts=[])', "set rendered"]
    body = prompting.template(for_llama_cpp=True, last_statements=_MARKERS_INTO_PARTS if needs_parts else ())
    padding = literal(projector.padding)
    after = [
        "endset",
        "if pictures.marker",
        f"set rendered = rendered.replace({literal(projector.placeholder)}, pictures.marker)",
        "endif",
        f"if {_START} in rendered",
        f"set marker = {_marker_in('rendered')}",
        f"set rendered = rendered.replace(marker, {padding} ~ marker ~ {padding})",
        "endif",
    ]
    # Jinja drops a template's last newline. The empty expression keeps any other space at the body's end.
    return _lines(before) + body.removesuffix("\n") + '{{ "" }}' + _lines(after) + "{{ rendered }}"


def _needs_parts(prompting: ExportPrompting, template: str, placeholder: str) -> bool:
    """Returns whether llmctl gives the template images as parts, and the prompt would differ if they were text."""
    if prompting.spec.template_name in FORMATS or not jinja.writes_images(prompting.spec.template or ""):
        return False
    tokens = prompting.tokenizer.special_tokens
    for chat in _PROBE_CHATS:
        from_text = jinja.attempt(template, chat, tokens).replace(IMAGE, placeholder)
        if from_text != jinja.attempt(template, [in_parts(message) for message in chat], tokens):
            return True
    return False


def _lines(statements: list[str]) -> str:
    return "".join(f"{{% {statement} %}}\n" for statement in statements)
