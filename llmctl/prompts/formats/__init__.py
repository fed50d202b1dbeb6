"""The built-in prompt formats, under the names that trainers give them. Each one compiles to a Jinja template."""

from llmctl.prompts.formats.catalog import FORMATS, candidates, find, likely, names

__all__ = ["FORMATS", "candidates", "find", "likely", "names"]
