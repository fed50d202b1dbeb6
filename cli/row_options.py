"""The options that several commands take for reading a file of rows, and for shaping its answers."""

from pathlib import Path
from typing import Annotated

import typer

Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding", metavar="NAME", help="The input's encoding, such as gbk or cp1251, where it cannot be told."
    ),
]
PromptField = Annotated[
    str | None,
    typer.Option(
        "--prompt-field", metavar="NAME", help='The key or column of the prompt, or several: "{context}\\n{question}".'
    ),
]
ReferenceField = Annotated[
    str | None, typer.Option("--reference-field", metavar="NAME", help="The key or column of the right answer.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Send the prompt as it is, with no template.")]
SchemaFile = Annotated[
    Path | None, typer.Option("--schema", metavar="FILE", help="A JSON schema that every answer must fit.")
]
Choices = Annotated[
    str | None,
    typer.Option(
        "--choices",
        metavar="A,B,...",
        help="Hold each answer to one of these, and give their probabilities. @FILE has one a line.",
    ),
]
