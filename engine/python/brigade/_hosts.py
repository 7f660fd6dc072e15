"""How the hosts of a job reach each other."""

import contextlib
import dataclasses
import fcntl
import ipaddress
import json
import os
import re
import socket
import struct

from brigade import _C

_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_SIOCGIFNETMASK = 0x891B
_IFF_RUNNING = 0x40

# The bridges that Docker, libvirt, Podman, LXC and Kubernetes make for one host's guests.
_LOCAL_BRIDGE = re.compile(r"(docker|virbr|podman|cni-podman|lx[cd]br|cni)\d+|br-[0-9a-f]{12}")

Interfaces = dict[str, str]  # "address/mask" by name


@dataclasses.dataclass(frozen=True)
class Route:
    """Where the other hosts find one host."""

    address: str
    # Given only where the address is not that of the host's name.
    interface: str | None = None


def choose_interface(group: _C.Group) -> None:
    """Sets GLOO_SOCKET_IFNAME, if the other hosts could not use Gloo's own choice. Collective."""

    def decide(hosts: list[str]) -> list[str]:
        return [route.interface or "" for route in find_routes(hosts)] or [""] * len(hosts)

    interface = len(group.global_ranks) > 1 and group.consult(describe_host(), decide)
    if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def gloo_interfaces() -> Interfaces:
    """The interfaces on which this rank's Gloo listens."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    own = None if any(names) else _resolve(socket.gethostname())
    return {n: a for n, a in _interfaces().items() if n in names or _address(a) == own}


def local_bridges() -> list[str]:
    """The interfaces that lead to no other host."""
    return [name for name in _interfaces(running=False) if _LOCAL_BRIDGE.fullmatch(name)]


def describe_host() -> str:
    """What `find_routes` needs to know of this rank's host."""
    name, every = socket.gethostname(), _interfaces()
    chosen = _chosen_by_user(every)
    usable = chosen or {n: a for n, a in every.items() if not _LOCAL_BRIDGE.fullmatch(n)}
    # Gloo does not look up the name either, if it is given an interface.
    resolved = None if os.environ.get("GLOO_SOCKET_IFNAME") else _resolve(name)
    # The name is of no use if it leads to an interface that was ruled out. One that leads to none
    # of ours, as over IPv6, is trusted unless the user has chosen another way.
    named = {interface for interface, address in every.items() if _address(address) == resolved}
    if named.isdisjoint(usable) and (named or chosen):
        resolved = None
    return json.dumps([name, sorted(every.values()), resolved, usable])


def find_routes(hosts: list[str]) -> list[Route]:
    """A route for each rank, given each one's `describe_host()`. Empty if all share a host.

    Host names serve if each resolves to a real address. Debian and Ubuntu resolve their own to
    loopback, and then the first subnet that all hosts share serves, or else each one's first.
    """
    names, addresses, resolved, interfaces = zip(*map(json.loads, hosts), strict=True)
    count = len(set(zip(names, map(tuple, addresses), strict=True)))
    if count == 1:
        return []
    if all(resolved):
        return [Route(address) for address in resolved]

    for candidate in interfaces[0].values():
        subnet = ipaddress.ip_interface(candidate).network
        routes = [route for host in interfaces if (route := _route_in(subnet, host))]
        # An address that several hosts have leads to none of them.
        if len(routes) == len(names) and len({route.address for route in routes}) == count:
            return routes
    anywhere = ipaddress.ip_network("0.0.0.0/0")
    return [
        Route(address) if address else _route_in(anywhere, host) or Route(name)
        for name, address, host in zip(names, resolved, interfaces, strict=True)
    ]


def _chosen_by_user(interfaces: Interfaces) -> Interfaces:
    """NCCL's variable lists prefixes, or after "=" whole names. After "^" it excludes them."""
    gloo = os.environ.get("GLOO_SOCKET_IFNAME")
    setting = f"={gloo}" if gloo else os.environ.get("NCCL_SOCKET_IFNAME", "")
    excludes, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    words = [word.partition(":")[0] for word in setting.lstrip("^=").split(",") if word]

    def is_listed(name: str) -> bool:
        return any(name == word if exact else name.startswith(word) for word in words)

    if excludes:
        return {
            n: a for n, a in interfaces.items() if not (is_listed(n) or _LOCAL_BRIDGE.fullmatch(n))
        }
    return {name: address for name, address in interfaces.items() if is_listed(name)}


def _route_in(
    subnet: ipaddress.IPv4Network | ipaddress.IPv6Network, interfaces: Interfaces
) -> Route | None:
    for name, address in interfaces.items():
        if ipaddress.ip_interface(address).ip in subnet:
            return Route(_address(address), name)
    return None


def _address(with_mask: str) -> str:
    return with_mask.partition("/")[0]


def _resolve(name: str) -> str | None:
    """The address that Gloo would take for this name, if another host could use it."""
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0])
    except (OSError, UnicodeError):
        return None
    return None if address.is_loopback or address.is_link_local else str(address)


def _interfaces(running: bool = True) -> Interfaces:
    """All interfaces with an IPv4 address, but loopback. With `running`, only those with a link."""
    found = {}
    # A sandbox may refuse to list them. Gloo then makes its own choice.
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            try:
                address, mask = (
                    socket.inet_ntoa(fcntl.ioctl(handle, question, request)[20:24])
                    for question in (_SIOCGIFADDR, _SIOCGIFNETMASK)
                )
                (flags,) = struct.unpack_from("H", fcntl.ioctl(handle, _SIOCGIFFLAGS, request), 16)
            except OSError:  # it has no address
                continue
            if not ipaddress.ip_address(address).is_loopback and (
                flags & _IFF_RUNNING or not running
            ):
                found[name] = str(ipaddress.ip_interface(f"{address}/{mask}"))
    return found
