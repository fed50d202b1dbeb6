"""The server's socket. Nothing here needs the serve extra."""

import errno
import ipaddress
import socket

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.settings.server import ServerSettings

BACKLOG = 2048  # How many connections the kernel queues until the server accepts them.


def listen(options: ServerSettings) -> socket.socket:
    """Opens the server's port, preferring IPv4. This comes first, so that a clash shows before any model loads."""
    try:
        addresses = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"--host {options.host!r} is not an address or a known name.") from None
    family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.no_auth):
        message = f"On {options.host}, anyone who can reach this machine could use the server."
        raise UsageError(message, "Set --api-key (or LLMCTL_API_KEY), or pass --no-auth to allow that.")
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {options.port} on {options.host} is already in use."
            raise LlmctlError(message, "Stop what is using it, or choose another with --port.") from None
        message = f"Cannot listen on {options.host}:{options.port}: {str(error.strerror).partition(' (')[0]}."
        raise LlmctlError(message, "Choose another --host or --port.") from None
    # asyncio turns Nagle's delay off only where a socket names TCP as its protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def is_private(address: str, options: ServerSettings) -> bool:
    """Returns whether only this machine uses the server.

    On loopback, a key or an allowed host name suggests a proxy or a tunnel.
    """
    return ipaddress.ip_address(address).is_loopback and not (options.api_key or options.allow_host)


def url_of(listener: socket.socket) -> str:
    """Returns a URL by which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
