"""This host's addresses, found without torch and without asking a host that nobody named."""

import socket
import sys

from sharding.errors import UserError

RENDEZVOUS = "SOFTEXPOSURE_RENDEZVOUS"
"""Names a URL at which ranks meet, in place of torchrun's address and port."""
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def address_towards(host: str) -> str:
    """The address from which this host reaches `host`. Connecting a datagram socket sends nothing."""
    try:
        # IPv4 first, where a name has both.
        family, _, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"Cannot reach {host}: {error.strerror}. Check the name and the network.") from None


def interface(address: str) -> str:
    """The name of the network interface that has `address`."""
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise UserError(f"{address} is not an address of this host. Give one that `ip address` lists.")


def free_port(address: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]
