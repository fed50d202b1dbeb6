"""Serves the browser page's static files, which lie beside this one, and parses Markdown for the page."""

import asyncio
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from starlette.exceptions import HTTPException

from llmctl.core import limits
from llmctl.core.errors import invalid
from llmctl.serve.guards import Body
from llmctl.wire.fields import required

router = APIRouter()

# The system's own table is not used, since on Windows it may call JavaScript plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in files(__name__).iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


@router.get("/")
@router.get("/page/{name}")
async def static_file(name: str = "index.html") -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@router.post("/markdown")
async def markdown(body: Body) -> Response:
    """Returns each block of a Markdown text, as the number of its first line and its syntax tree.

    The reply holds no HTML, so the page needs none of the browser's parsers.
    """
    text = required(body, "text", str)
    if len(text) > limits.MARKDOWN_CHARS:
        raise invalid("text", f"at most {limits.MARKDOWN_CHARS} characters")
    return await asyncio.to_thread(_blocks, text)


def _blocks(text: str) -> Response:
    try:
        blocks = SyntaxTreeNode(_PARSER.parse(text)).children
        return JSONResponse([{"line": block.map[0] if block.map else 0, "tree": _tree(block)} for block in blocks])
    except RecursionError:  # Emphasis can nest without end.
        return JSONResponse([{"line": 0, "tree": ["paragraph", "p", text]}])


def _tree(node: SyntaxTreeNode) -> Any:
    """Returns a text node as a string, and any other node as [type, detail, *children].

    The detail is a code fence's language, or else the first attribute (such as a link's address), or else the tag.
    """
    if node.type == "text":
        return node.content
    detail = next(iter(node.attrs.values()), node.tag) if node.type != "fence" else node.info
    children = [_tree(child) for child in node.children] if node.children else [node.content]
    return ["inline" if node.hidden else node.type, detail, *children]
