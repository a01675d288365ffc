"""Which servers a task's HTTP, FTP and DRS URLs may reach."""

import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from tesferry.errors import InvalidError, StorageError, quoted
from tesferry.v1.failure_pb2 import Reason

Address = IPv4Address | IPv6Address

# Clouds serve credentials from link-local addresses, and AWS over IPv6 from its own range.
_METADATA = tuple(map(ip_network, ("169.254.0.0/16", "fe80::/10", "fd00:ec2::/32")))
_MAPPED = IPv6Network("::ffff:0:0/96")
# A gateway may deliver these to the IPv4 address in their last 32 bits.
_TRANSLATED = (IPv6Network("64:ff9b::/96"), IPv6Network("::/96"))
_NAME_RULE = re.compile(r"(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]*[a-z_][a-z0-9_-]*")


class Guard:
    """Link-local addresses are always refused, then what is denied, then what is not allowed."""

    def __init__(self, allow: Iterable[str] = (), deny: Iterable[str] = ()) -> None:
        self._allowed = _Rules(allow, "Transfer.AllowHosts")
        self._denied = _Rules(deny, "Transfer.DenyHosts")

    def refusal(self, host: str, address: str = "") -> str:
        """Why `host` may not be reached at `address`, or "". Nothing is looked up.

        Without an address, only the name is judged, or the address that it spells.
        """
        name = _folded(host)
        number = _numeric(address or name)
        aliases = list(_aliases(number)) if number else []
        if any(alias in network for alias in aliases for network in _METADATA):
            return "is a link-local or metadata address, which no task may reach. Use another URL."
        if self._denied.match(name, aliases):
            return "is denied by Transfer.DenyHosts. Use another URL, or ask the operator."
        if self._allowed and not self._allowed.match(name, aliases[:1]):
            return "is not in Transfer.AllowHosts. Use another URL, or ask the operator."
        return ""

    def dial(self, to: tuple[str, int], timeout: float) -> socket.socket:
        """Connect to an address that has passed. The name is looked up once, so it cannot move."""
        host, port = to
        self.check_name(host)
        found = _resolve(host)
        permitted = [address for address in found if not self.refusal(host, address)]
        if not permitted:
            self.check(host, found[0])
        for address in permitted[:-1]:
            with suppress(OSError):
                return socket.create_connection((address, port), timeout)
        return socket.create_connection((permitted[-1], port), timeout)

    def check_name(self, host: str) -> None:
        """Raise for a host that is refused whatever its addresses, before it is looked up."""
        if _numeric(host) or self._denied.match(_folded(host), []):
            self.check(host)

    def check_for_proxy(self, host: str) -> None:
        """A proxy chooses the address, so all that the name has here must pass, if it has any."""
        try:
            found = _resolve(host)
        except OSError:
            found = [""]
        for address in found:
            self.check(host, address)

    def check(self, host: str, address: str = "") -> None:
        """Raise if there is a `refusal`."""
        if refusal := self.refusal(host, address):
            raise StorageError(Reason.REASON_NOT_ALLOWED, f"the host {quoted(host)} {refusal}")


class _Rules:
    def __init__(self, rules: Iterable[str], key: str) -> None:
        self._names: list[str] = []
        self._networks: list[IPv4Network | IPv6Network] = []
        for index, rule in enumerate(rules):
            try:
                self._networks.append(_network(rule))
            except ValueError:
                if not _NAME_RULE.fullmatch(name := _folded(rule)) or _numeric(name):
                    raise InvalidError(
                        Reason.REASON_INVALID_CONFIG,
                        "is not a host rule. Give a name, *.domain, an address or a CIDR range, "
                        "with no scheme, port or path.",
                        field=f"{key}[{index}]",
                    ) from None
                self._names.append(name)

    def __bool__(self) -> bool:
        return bool(self._names or self._networks)

    def match(self, name: str, addresses: list[Address]) -> bool:
        return any(
            name.endswith(rule[1:]) if rule.startswith("*") else name == rule
            for rule in self._names
        ) or any(address in network for address in addresses for network in self._networks)


def _resolve(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _folded(name: str) -> str:
    """The name as a resolver is given it."""
    with suppress(UnicodeError):
        name = name.encode("idna").decode()
    return name.lower().removesuffix(".")


def _network(rule: str) -> IPv4Network | IPv6Network:
    network = ip_network(rule, strict=False)
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
        return IPv4Network((network.network_address.packed[-4:], network.prefixlen - 96))
    return network


def _numeric(text: str) -> Address | None:
    """The address that `text` spells. A resolver also reads `2130706433` and `0x7f.1`."""
    with suppress(ValueError):
        return ip_address(text.partition("%")[0])
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(text))
    return None


def _aliases(address: Address) -> Iterator[Address]:
    """The address in its plain form, then those to which a connection to it may be delivered."""
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    yield address
    if address.is_unspecified:
        yield ip_address("127.0.0.1" if address.version == 4 else "::1")
    elif isinstance(address, IPv6Address) and not address.is_loopback:
        if address.sixtofour:
            yield address.sixtofour
        if any(address in network for network in _TRANSLATED):
            yield IPv4Address(address.packed[-4:])
