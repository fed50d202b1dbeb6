"""Builds a command's settings, in the same way for the command line and for a Python program."""

from dataclasses import replace

from llmctl.core.reporter import Reporter
from llmctl.settings import chain
from llmctl.settings.intent import LoadSettings, with_intent
from llmctl.settings.options import Values

# These only show answers, so they may fall back on the starter model. The others measure or write a model, which
# must be one that the user meant.
_STARTER_COMMANDS = ("chat", "generate", "serve")


def command_settings(
    command: str,
    flags: Values,
    variables: Values,
    reporter: Reporter,
    *,
    reads_files: bool = True,
    has_other_server: bool = False,
) -> LoadSettings:
    """Returns the settings that the flags, the variables and then the settings files give.

    With `has_other_server`, the API key is for a server that compare's --against names, and so it needs no --url.
    """
    flags = dict(flags)
    other_servers_key = flags.pop("api_key", variables.get("api_key")) if has_other_server else None
    settings = chain.from_flags(flags, variables, reporter)
    settings = with_intent(
        settings,
        allows_starter=command in _STARTER_COMMANDS,
        comparing=command == "compare",
        one_user=command == "chat",
    )
    if reads_files:
        settings = chain.apply_files(settings)
    if settings.ray:
        from llmctl.system.extras import require_extra

        require_extra("ray")
        settings = chain.for_ray(settings, flags, reporter)
    return settings if other_servers_key is None else replace(settings, api_key=other_servers_key)
