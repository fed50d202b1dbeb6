"""The transformers runner: every causal architecture, PEFT method and device.

Importing any of its modules raises an LlmctlError that names the package at fault, if the libraries are broken.
"""

from llmctl.system.broken_imports import naming_broken_package
from llmctl.system.quiet import quiet_libraries

quiet_libraries()
with naming_broken_package():
    import peft  # noqa: F401 (it imports transformers' models, and those import the optional packages)
