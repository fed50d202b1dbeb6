"""Puts a row's column of images into its messages, or says why it is not sent."""

from dataclasses import replace
from pathlib import Path

from llmctl.data import columns
from llmctl.data.conversations import bad_row
from llmctl.data.examples import Caveat, Example
from llmctl.data.pictures import TAG, UNFILLED, count_places, images_in, with_images
from llmctl.data.row_view import Fields, RowView, first_of
from llmctl.files.images import names_image
from llmctl.prompts.messages import has_images


def with_row_images(example: Example, row: RowView, folder: Path) -> Example:
    """Adds the images, unless the messages bring their own, or --prompt-field gives them no place."""
    unused = row.unused(example.keys)
    column = first_of(unused, columns.IMAGES)
    messages = example.request.messages
    if messages is None:
        if column:
            fix = f'Give one as in training: --prompt-field "{{{column}}}Describe it." --reference-field text'
            raise bad_row(f'The row has "{column}", and no question about it.', fix)
        return example
    has_parts = has_images(messages)
    places = count_places(messages)
    if column and (places or not (has_parts or row.chosen.prompt)):
        images = images_in(unused[column], column, folder)
        example = example.using(prompt=[column])
    elif has_parts:
        images = []
    elif places and row.has(columns.IMAGES) and not row.chosen.prompt:
        raise bad_row(f"The prompt has {TAG}, and the row's images are empty.")
    else:
        return example.with_caveat(_unsent_caveat(unused, places, is_chosen=bool(row.chosen.prompt)))
    return replace(example, request=replace(example.request, messages=with_images(messages, images, folder)))


def _unsent_caveat(unused: Fields, places: int, is_chosen: bool) -> Caveat | None:
    """Returns the caveat for a row that seems to have images, and sends none."""
    seeming = (name for name, value in unused.items() if names_image(value[0] if isinstance(value, list) else value))
    if column := first_of(unused, columns.IMAGES):
        text = f'"{column}" is not sent. To send it, give it a place: --prompt-field "{{{column}}}{{question}}".'
    elif name := next(seeming, None):
        text = f'"{name}" seems to name images, and is not sent. To send them, call it "images".'
    elif places:
        text = UNFILLED
    else:
        return None
    return Caveat("no_image", text, spoils_prompt=not is_chosen)
