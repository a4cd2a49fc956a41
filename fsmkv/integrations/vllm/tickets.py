"""What P tells D through the router. Any client can write one, and it names addresses for D to dial."""

import hmac
import ipaddress
import json
from typing import Annotated, Literal

import msgspec

import fsmkv

Secret = str | bytes | Literal[False] | None

# The handshake keys the same HMAC with the same secret, and none of its messages begins like this.
_PURPOSE = b"vllm ticket\0"


class Ticket(msgspec.Struct, frozen=True):
    """Where a prompt's first `tokens` tokens are on offer.

    The key ends in their digest, so a ticket that has been altered to fit another prompt finds no offer.
    """

    key: str
    sources: Annotated[list[str], msgspec.Meta(min_length=1)]
    tokens: Annotated[int, msgspec.Meta(ge=0)]
    signature: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""


def write(ticket: Ticket, secret: Secret) -> object:
    """As plain data, and signed if there is a secret."""
    signature = _signature(ticket, secret) if secret else ""
    return msgspec.to_builtins(msgspec.structs.replace(ticket, signature=signature))


def read(data: object, secret: Secret) -> Ticket:
    """A ticket on which D may act. For any other, the `Error` says why not."""
    try:
        ticket = msgspec.convert(data, Ticket, strict=False)  # some routers turn every number into a float
    except (msgspec.ValidationError, UnicodeError) as problem:
        raise fsmkv.Error(f"it has no ticket from fsmkv: {problem}") from None
    if secret:
        if not ticket.signature:
            raise fsmkv.Error("its ticket is not signed: give prefill this server's secret")
        if not hmac.compare_digest(ticket.signature, _signature(ticket, secret)):
            raise fsmkv.Error("its ticket has been altered, or was signed with another secret")
    elif secret is None and (beyond := [each for each in ticket.sources if not _is_loopback(each)]):
        raise fsmkv.Error(
            f"its ticket names {beyond[0]!r:.80}, which is not a loopback address, and there is no secret: "
            'give both servers one in FSMKV_SECRET, or set "secret": false to trust the network'
        )
    return ticket


def _signature(ticket: Ticket, secret: str | bytes) -> str:
    """Of the values and not their text, which a router is free to rewrite."""
    key = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
    signed = json.dumps([ticket.key, ticket.sources, ticket.tokens]).encode()
    return hmac.digest(key, _PURPOSE + signed, "sha256").hex()


def _is_loopback(address: str) -> bool:
    """No name is looked up, since its owner could give another answer to the dial."""
    host = address.rpartition(":")[0].removeprefix("[").removesuffix("]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
