"""Command lines that newcomers get wrong, and what each most likely meant."""

import os
from typing import Any

from llmctl.core.errors import UsageError

REPEAT_IMAGE = "Give --image before each file, and then the prompt."


def refuse_borrowed_flags(command: str | None, args: list[str]) -> None:
    """Raises if the arguments have another command's flag, for which this command has a way of its own."""
    if command == "chat" and "--image" in args:
        raise UsageError("chat has no --image.", "In the chat, type /image FILE before the message.")


def stray_words_error(context: Any, words: list[str]) -> UsageError:
    """Returns the error for words that no argument takes, with a fix for their likeliest cause.

    Most often they are a prompt without its quotes, or a path without its flag.
    """
    given = context.params
    command = context.command_path
    if given.get("image_files") and os.path.isfile(given["prompt"] or ""):
        fix = REPEAT_IMAGE
    elif "prompt" in given:
        fix = "Put the whole prompt in quotes."
    elif "adapters" in given and "path" not in given and not given["adapters"]:
        fix = f"To name an adapter, write --adapter {words[0]}"
    else:
        fix = f"A path with spaces needs quotes, and each value its own flag. See '{command} --help'."
    return UsageError(f"{command} does not expect {' '.join(words)!r:.80}.", fix)
