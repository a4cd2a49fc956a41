"""Which links lead to an address. A peer may have several: the one that it gives out, and any name for it."""

from collections.abc import Iterable, Mapping, Sequence

from fsmkv.entities.records import Core, Link
from fsmkv.machines.link import COMING_UP

Spellings = Mapping[str, Sequence[str]]  # the numeric addresses for which each name stands


def find(
    core: Core, addresses: Iterable[str], among: Iterable[Link], known: Spellings
) -> dict[str, list[Link]]:
    """Every link to the engine at each address. One that is up at that very address settles which."""
    made_to: dict[str, list[Link]] = {}
    known_as: dict[str, list[Link]] = {}
    for link in among:
        made_to.setdefault(link.address, []).append(link)
        for name in _names(link):
            for spelling in name, *known.get(name, ()):
                known_as.setdefault(spelling, []).append(link)
    found = {}
    for address in addresses:
        spellings = address, *known.get(address, ())
        links = made_to.get(address, [])
        if not is_up(links):
            links = links + [link for each in spellings for link in known_as.get(each, ())]
        found[address] = list(dict.fromkeys(each for link in links for each in _with_siblings(core, link)))
    return found


def is_up(links: Iterable[Link]) -> bool:
    """If so, it is known which engine they lead to."""
    return any(link.state not in COMING_UP for link in links)


def worth_looking_up(among: Iterable[Link], addresses: Iterable[str]) -> tuple[list[str], list[Link]]:
    """Those that could be another name for some link, and those links. No name changes a port."""
    ports = {address: _port(address) for address in addresses}
    wanted = set(ports.values())
    links = [link for link in among if not wanted.isdisjoint(map(_port, _names(link)))]
    linked = {_port(name) for link in links for name in _names(link)}
    return [address for address, port in ports.items() if port in linked], links


def to_look_up(addresses: Iterable[str], links: Iterable[Link]) -> tuple[str, ...]:
    """Where a dialled peer was found is known already, but not what its own address stands for."""
    return tuple(dict.fromkeys([*addresses, *(_names(link)[-1] for link in links)]))


def _names(link: Link) -> tuple[str, ...]:
    return link.address, *(link.peer.aliases if link.peer else ())


def _with_siblings(core: Core, link: Link) -> list[Link]:
    """Crossing dials and aliases can make several links to one engine."""
    links = core.peers[link.peer.incarnation] if link.peer and link.state not in COMING_UP else [link]
    return [*links, *(each.relief for each in links if each.relief)]


def _port(address: str) -> str:
    return address.rpartition(":")[2].lstrip("0")
