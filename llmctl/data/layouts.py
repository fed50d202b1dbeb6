"""Finds the prompt and the reference answer in a row, whichever trainer it was written for.

The row's shape gives a first example. Each later step adds to it from the keys that no earlier step has used.
"""

from dataclasses import replace
from pathlib import Path

from llmctl.data import beside, columns
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.conversations import bad_row
from llmctl.data.examples import TEXT_PAIR, Caveat, Example, ReadingVersion
from llmctl.data.grounding import with_objects
from llmctl.data.references import reference_names, with_reference
from llmctl.data.row_images import with_row_images
from llmctl.data.row_settings import with_model, with_sampling
from llmctl.data.row_view import Fields, RowView, first_of
from llmctl.data.shapes import find_shape


def example_of(
    row: Fields, chosen: Chosen = UNCHOSEN, folder: Path = Path(), *, is_table: bool = False, as_data: bool = False
) -> Example:
    """Reads what a row asks and expects. Images are looked for in `folder`. Raises RequestError.

    Keys such as "temperature" are data in a table, in a row with a reference, and wherever `as_data` says so.
    """
    chosen = chosen.for_keys(row)
    view = RowView(row, chosen, is_table)
    shape, name = find_shape(view)
    if not chosen.prompt and (media := first_of(view.values, columns.OTHER_MEDIA)):
        raise bad_row(f'The row has "{media}", and only text and images can be sent.')

    example = replace(shape.read(view, name), values={columns.plain(key): value for key, value in row.items()})
    if name in view.cells_of_messages and name not in columns.CONVERSATION:
        example = example.read_since(ReadingVersion.THIRD)
    example = beside.with_earlier_turns(example, view)
    example = with_reference(example, view, name)
    if shape.is_question and not chosen.prompt:
        example = beside.with_rest_of_question(example, view, name)
    example = with_row_images(example, view, folder)
    example = beside.with_tools(example, view)
    example = with_objects(example, view)

    has_reference = bool(example.keys.reference) or view.has(reference_names(name))
    has_reference |= example.has_caveat("answer_to_avoid")
    example = with_sampling(example, view, keys_are_data=is_table or as_data or has_reference)
    example = with_model(example, view)

    if not chosen.prompt:
        example = beside.with_unsent_named(example, view, name, shape.is_conversation)
        if shape.is_question and _is_text_pair(example, view, name):
            example = example.with_caveat(Caveat("text_pair", TEXT_PAIR))
    return _with_unused_named(example, view)


def _is_text_pair(example: Example, row: RowView, prompt_name: str) -> bool:
    """Returns whether the row is TRL's plain prompt and completion, with nothing more to send."""
    is_pair = prompt_name == "prompt" and "completion" in row.free_values
    return is_pair and example.question == row.values["prompt"] and not example.is_incomplete


def _with_unused_named(example: Example, row: RowView) -> Example:
    """Returns the example with the keys that nothing has used listed in `keys.unused`."""
    partly_used = {name.partition(".")[0] for name in example.keys.used}  # "a" counts as used if "a.b" is.
    unused = tuple(name for name in row.unused(example.keys) if name not in partly_used)
    return replace(example, keys=replace(example.keys, unused=unused)) if unused else example
