"""This host's network addresses. Its name may not lead to any: Debian maps it to 127.0.1.1."""

import ipaddress
import os
import socket

import psutil


def _is_local_only(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_link_local


def _by_interface() -> dict[str, list[str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        interface: [entry.address for entry in entries if entry.family in families]
        for interface, entries in psutil.net_if_addrs().items()
    }


def of_host_name() -> list[str]:
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(socket_address[0]) for *_, socket_address in found]


def host_name_is_reachable() -> bool:
    """Whether other hosts can reach the address that this one takes its own name to mean."""
    named = of_host_name()
    return bool(named) and not _is_local_only(named[0])


def candidates() -> list[str]:
    """Addresses at which other hosts may reach this one, the most likely first."""
    interfaces = _by_interface()
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    everything = [address for addresses in interfaces.values() for address in addresses]
    ordered = dict.fromkeys([*interfaces.get(chosen, ()), *of_host_name(), *everything])
    return [address for address in ordered if not _is_local_only(address)]


def interface_towards(address: str, port: int) -> str | None:
    """The interface by which this host reaches an address, or that has it."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # Connecting a datagram socket only looks up the route, and sends nothing.
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        own = probe.getsockname()[0]
    return next((interface for interface, addresses in _by_interface().items() if own in addresses), None)
