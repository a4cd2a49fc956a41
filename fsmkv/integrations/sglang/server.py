"""What a server's settings mean for fsmkv: a rank's place, its engine's options, and where things listen."""

import json
import logging
import os
from typing import Any, Self

import attrs
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

import fsmkv
from fsmkv.integrations import servers

MAX_DIRECTORY_LINKS = 8192

OPTIONS_VARIABLE = "FSMKV_OPTIONS"
HOW_TO_REACH_OTHER_HOSTS = (
    "give both servers a secret in FSMKV_SECRET, "
    f'or put "secret": false in {OPTIONS_VARIABLE} to trust the network'
)

logger = logging.getLogger("sglang.fsmkv")


@attrs.frozen
class Rank:
    """A scheduler's place. Each of the `dp` *groups* of `tp` x `pp` ranks serves requests of its own."""

    tp: int
    tp_rank: int
    pp: int
    pp_rank: int
    dp: int
    dp_rank: int
    dcp: int  # so many neighbours among the `tp` ranks deal a request's tokens

    @classmethod
    def of(cls, args: Any) -> Self:
        parallel = get_parallel()
        return cls(
            tp=parallel.attn_tp_size,
            tp_rank=parallel.attn_tp_rank,
            pp=parallel.pp_size,
            pp_rank=args.pp_rank,
            dp=parallel.num_dp_ranks,
            dp_rank=parallel.attn_dp_rank if parallel.dp_size == 1 else args.system_dp_rank or 0,
            dcp=parallel.attn_dcp_size,
        )

    @property
    def group_size(self) -> int:
        return self.tp * self.pp

    @property
    def in_group(self) -> int:
        return self.pp_rank * self.tp + self.tp_rank

    @property
    def number(self) -> int:
        return self.dp_rank * self.group_size + self.in_group


def read_options() -> dict[str, Any]:
    """The `Engine`'s options, and `model`."""
    try:
        given = json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")
    except ValueError as problem:
        raise fsmkv.Error(f"{OPTIONS_VARIABLE} must be a JSON object, and is not JSON: {problem}") from None
    if not isinstance(given, dict):
        raise fsmkv.Error(f"{OPTIONS_VARIABLE} must be a JSON object, not {type(given).__name__}")
    servers.require_known(OPTIONS_VARIABLE, given, ["model"])
    return {"timeout": envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()} | given


def follows_room() -> bool:
    """Whether a request's group is its room modulo their number, unless the router names one."""
    is_the_rule = get_parallel().load_balance_method == "follow_bootstrap_room"
    return is_the_rule and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()


def rank_engine(options: dict[str, Any], rank: Rank, *, is_dialled: bool) -> fsmkv.Engine:
    """Decode only dials, and so needs no port beyond loopback."""
    if is_dialled and "listen" not in options:
        options = options | {"listen": _address(_host_of_ranks(options), 0)}
    return fsmkv.Engine(**servers.options_for_rank(options, rank.number, get_local_ip_auto))


def directory_engine(options: dict[str, Any], host: str, port: int) -> fsmkv.Engine:
    if servers.secret_of(options) is None and host in servers.LOOPBACK_FOR_WILDCARD:
        logger.warning("fsmkv serves only this host and user. To serve others, %s.", HOW_TO_REACH_OTHER_HOSTS)
        host = servers.LOOPBACK_FOR_WILDCARD[host]
    require_trusted(options, address := _address(host, port), "--host")
    shared = {name: options[name] for name in ("secret", "transport", "checksum") if name in options}
    own = {"listen": address, "max_links": MAX_DIRECTORY_LINKS}
    return fsmkv.Engine(**servers.options_for_rank(shared | own, 0, get_local_ip_auto))


def directory_address() -> str:
    """Where this prefill rank finds its server's directory, which is on the first node."""
    parallel, host, port = get_parallel(), get_serving().host, get_disagg().disaggregation_bootstrap_port
    if parallel.nnodes > 1:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
        port = parallel.world_group.broadcast_object(port, src=0)  # a launcher may give each node another
    return dialable(_address(host, port))


def dialable(address: str) -> str:
    """SGLang takes a wildcard to mean this host."""
    host = servers.LOOPBACK_FOR_WILDCARD.get(servers.host_of(address))
    return _address(host, address.rpartition(":")[2]) if host else address


def require_trusted(options: dict[str, Any], address: str, what: str) -> None:
    if servers.secret_of(options) is None and not servers.is_loopback(address):
        host = servers.host_of(address)
        raise fsmkv.Error(f"{what} is {host!r:.80}, which is not loopback: {HOW_TO_REACH_OTHER_HOSTS}")


def _host_of_ranks(options: dict[str, Any]) -> str:
    """They can be reached from wherever the server itself can."""
    host: str = get_serving().host
    has_a_secret = servers.secret_of(options) is not None
    has_one_node = get_parallel().nnodes == 1
    if not (has_a_secret or has_one_node):
        raise fsmkv.Error(f"this server has several nodes: {HOW_TO_REACH_OTHER_HOSTS}")
    if not has_a_secret:
        return "127.0.0.1"
    is_the_best = host not in servers.LOOPBACK_FOR_WILDCARD and not os.environ.get("SGLANG_HOST_IP")
    if has_one_node and (is_the_best or servers.is_loopback(_address(host, 0))):
        return host
    return str(get_local_ip_auto())


def _address(host: str, port: int | str) -> str:
    return f"{servers.bracketed(host)}:{port}"
