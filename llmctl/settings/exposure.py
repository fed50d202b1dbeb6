"""How far a settings file may open the server.

A folder that was cloned or downloaded can bring its own llmctl.toml, whose author also knows any key in it. So a file
may close the server, but only a flag or a variable opens it to other machines or to web sites.
"""

import ipaddress
import re

from llmctl.core.reporter import Reporter
from llmctl.settings.options import Values
from llmctl.settings.server import SERVER, ServerSettings

_ORIGIN = re.compile(r"https?://(?P<host>\[[^]]+]|[^:/]+)(:\d+)?/?", re.I)
# Nobody can register a name under these, and so no web site can point one at this machine.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".test", ".example")


def server_values(from_files: Values, given: Values, reporter: Reporter) -> Values:
    """Returns the server's options: those `given` by flags and variables, over what the files are allowed to set.

    A line that is not allowed is named in a warning, and its option gets the default.
    """
    values = from_files | given
    has_own_key = bool(given.get("api_key"))

    def leave_out(name: str, value: str | None, danger: str) -> None:
        option = SERVER[name]
        line = option.flag.removeprefix("--") + (f" {value!r}" if value else "")
        way_out = f"If you mean it, pass {option.flag} or set {option.variable}."
        reporter.warn(f"Ignoring {line} in the settings file: a file cannot {danger}. {way_out}")

    if "no_auth" not in given and values.get("no_auth"):
        leave_out("no_auth", None, "switch off the key")
        values["no_auth"] = False

    host = values.get("host", ServerSettings.host)
    is_users_choice = "host" in given or has_own_key or values.get("no_auth")
    # With no key at all, the server itself refuses an address beyond loopback. But a site's name can resolve to it.
    if not is_users_choice and not is_loopback(host) and (from_files.get("api_key") or not _is_private_name(host)):
        leave_out("host", host, "open the server to other machines")
        values["host"] = ServerSettings.host

    if "cors_origin" in from_files and "cors_origin" not in given:
        values["cors_origin"] = tuple(filter(_is_local_origin, from_files["cors_origin"]))
        for origin in from_files["cors_origin"]:
            if origin not in values["cors_origin"]:
                leave_out("cors_origin", origin, "open the server to web sites")

    if "allow_host" in from_files and "allow_host" not in given and not has_own_key:
        values["allow_host"] = tuple(filter(_is_private_name, from_files["allow_host"]))
        for name in from_files["allow_host"]:
            if name not in values["allow_host"]:
                leave_out("allow_host", name, "open the server to web sites")
    return values


def is_loopback(host: str) -> bool:
    """Returns whether an address or a name can only mean this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_local_origin(origin: str) -> bool:
    """Returns whether a web origin, such as http://localhost:3000, is on this machine."""
    match = _ORIGIN.fullmatch(origin)
    return match is not None and is_loopback(match["host"])


def _is_private_name(name: str) -> bool:
    """Returns whether no web site could own this host name. A bare address counts, since DNS rebinding needs a name."""
    host = re.sub(r":\d+$", "", name.lower())
    is_address = re.fullmatch(r"[\d.]+", host) or ":" in host
    is_single_word = re.fullmatch(r"[\w-]+", host)
    return bool(is_address or is_single_word) or host.endswith(_PRIVATE_DOMAINS)
