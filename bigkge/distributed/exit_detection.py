"""Detects the exit of a process on any reachable host, without a timeout.

The process keeps a listening socket, and never accepts a connection. Its kernel completes connections while it is slow,
swapped out or suspended. Once it has exited, the kernel resets them, and refuses new ones.
"""

import socket
from contextlib import suppress

type Address = tuple[str, int]


def create_listener(server_address: Address) -> socket.socket:
    """Return a socket that listens on a free port of the interface through which this host reaches `server_address`."""
    with socket.create_connection(server_address) as connection:
        host, _, *ipv6_fields = connection.getsockname()
        return socket.create_server((host, 0, *ipv6_fields), family=connection.family)


def wait_for_listener_exit(address: Address) -> None:
    """Return when the process that listens on `address` has exited. Raise OSError if that cannot be observed."""
    # A firewall may refuse the first connection, or reset an idle one. So only a later refusal confirms the exit.
    _wait_for_disconnection(address)
    with suppress(ConnectionRefusedError):
        while True:
            _wait_for_disconnection(address)


def _wait_for_disconnection(address: Address) -> None:
    with suppress(ConnectionResetError), socket.create_connection(address) as connection:
        connection.recv(1)
