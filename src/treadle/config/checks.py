"""What cannot work with any model, though each value has its flag's type and range."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from treadle.config.flags import Flag, dashed
from treadle.errors import ConfigError

if TYPE_CHECKING:
    from treadle.config.server_args import ServerArgs

_HTTP_ONLY = (
    *("chat_template", "parse_chat_markers", "tool_call_parser", "reasoning_parser"),
    *("sse_keepalive_interval", "force_stream_usage"),
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.IGNORECASE)


def check_together(args: ServerArgs, flags: list[Flag]) -> None:
    """Raise `ConfigError`, or put the keys and the origins in their usual form."""
    _check_effects(args, [flag for flag in flags if _is_set(args, flag)])
    _check_names(args)
    _check_token_budget(args)
    _check_layout(args)
    args.api_key = checked_key(args.api_key, "api_key")
    args.admin_api_key = checked_key(args.admin_api_key, "admin_api_key")
    args.allowed_origins = [_checked_origin(origin) for origin in args.allowed_origins]


def _is_set(args: ServerArgs, flag: Flag) -> bool:
    # A plug-in's value, such as an array, may not compare as true or false.
    return (getattr(args, flag.field) != flag.default) is True


def _check_effects(args: ServerArgs, given: list[Flag]) -> None:
    for flag in given:
        for needed in flag.needs:
            if not getattr(args, needed):
                raise ConfigError(f"{flag.name} does nothing without {dashed(needed)}")
        if args.grpc_mode and flag.field in _HTTP_ONLY:
            raise ConfigError(f"{flag.name} is for the HTTP APIs and does nothing with --grpc-mode")
    fields = {flag.field for flag in given}
    if "load_balance_method" in fields and args.dp_size == 1:
        raise ConfigError("--load-balance-method does nothing without --dp-size")
    if "dist_timeout" in fields and args.tp_size * args.pp_size == 1:
        raise ConfigError("--dist-timeout does nothing without --tp-size or --pp-size")
    if "health_timeout" in fields and args.health_timeout > args.watchdog_timeout:
        raise ConfigError(
            f"--health-timeout {args.health_timeout:g} exceeds --watchdog-timeout "
            f"{args.watchdog_timeout:g}, at which requests fail: raise that too"
        )
    if args.schedule_policy == "lpm" and args.disable_radix_cache:
        raise ConfigError("--schedule-policy lpm needs the cache: drop --disable-radix-cache")


def _check_names(args: ServerArgs) -> None:
    for name in ("model_path", "revision", "served_model_name", "chat_template", "host"):
        value = getattr(args, name)
        if value is not None and (not value.strip() or _UNPRINTABLE.search(value)):
            raise ConfigError(f"{dashed(name)} must be printable and not empty: {value!r}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", args.metrics_prefix):
        raise ConfigError(
            f"--metrics-prefix takes letters, digits and _, not {args.metrics_prefix!r}"
        )


def _check_token_budget(args: ServerArgs) -> None:
    requests, budget, tp = args.max_running_requests, args.max_tokens, args.tp_size
    named = f"--max-running-requests (--max-batch-size) {requests}"
    if requests is not None and requests % tp:
        raise ConfigError(
            f"{named} must be a multiple of --tp {tp}: use {requests + -requests % tp}"
        )
    if requests is not None and requests > budget:
        raise ConfigError(
            f"{named} exceeds --max-tokens {budget}, and each request takes a token per step: "
            f"raise --max-tokens to {requests} or lower --max-running-requests"
        )
    if budget < tp:
        raise ConfigError(
            f"--max-tokens {budget} must be at least --tp {tp}: "
            f"raise --max-tokens to {tp} or lower --tp"
        )


def _check_layout(args: ServerArgs) -> None:
    ranks, nodes = args.tp_size * args.pp_size, args.nnodes
    if ranks % nodes:
        raise ConfigError(
            f"--tp {args.tp_size} times --pp {args.pp_size} must be a multiple of --nnodes {nodes}"
            ": for whole replicas on several machines, start a server on each behind a gateway"
        )
    if args.node_rank >= nodes:
        raise ConfigError(f"--node-rank {args.node_rank} must be below --nnodes {nodes}")
    if args.dist_init_addr is not None:
        if nodes == 1:
            raise ConfigError("--dist-init-addr does nothing without --nnodes")
        split_address(args.dist_init_addr)


def split_address(address: str | None) -> tuple[str, int]:
    """The host and the port of `--dist-init-addr`, which only `treadle plan` can do without."""
    if address is None:
        raise ConfigError("--nnodes needs --dist-init-addr, the HOST:PORT of node 0")
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[3]) < 65_536:
        raise ConfigError(
            f"--dist-init-addr takes HOST:PORT, as in 10.0.0.1:5000 or [fd00::1]:5000: {address!r}"
        )
    return match[1] or match[2], int(match[3])


def checked_key(key: str | None, field: str) -> str | None:
    if key is None:
        return None
    key = key.strip()  # a key read from a file often ends in a newline
    # An empty key is usually a shell variable that was not set. It must not open the server.
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(
            f"{dashed(field)} (or TREADLE_{field.upper()}) must be printable ASCII and not empty"
        )
    return key


def _checked_origin(origin: str) -> str:
    as_browsers_send_it = origin.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+", as_browsers_send_it):
        raise ConfigError(
            f"--allowed-origins takes * or origins like http://localhost:3000, not {origin!r}"
        )
    return as_browsers_send_it
