"""Settles every limit before any weights are fetched. `make_plan` is a pure function.

A value that the user gave is kept or refused, never adjusted. A derived one is, with a notice.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from treadle.config import footprint, machine
from treadle.config.footprint import GIB, format_bytes
from treadle.config.model_config import PAGE_SIZE, ModelConfig
from treadle.config.server_args import DEFAULT_MAX_TOKENS, ServerArgs
from treadle.errors import ConfigError

TOKENS_PER_REQUEST = 256  # of KV pool, for each request of the automatic size
_SHORTEST_CONTEXT = 2  # a token in and a token out

Args = TypeVar("Args", bound=ServerArgs)


@dataclass(frozen=True)
class Memory:
    """Where the memory goes, in bytes, over all processes."""

    available: int
    weights: int
    processes: int
    kv_pool: int
    kv_per_token: int


@dataclass(frozen=True)
class Plan:
    """The limits of one replica."""

    max_running_requests: int
    max_tokens: int
    max_total_tokens: int
    context_length: int
    set_by: dict[str, str]  # for each of the four, what set it
    memory: Memory
    notices: tuple[str, ...]  # for the log: derived values that had to be adjusted

    def apply(self, server_args: Args) -> Args:
        """Return the arguments that every process gets: a copy, with no limit left open."""
        for name in ("tp", "pp", "dp"):
            if (size := getattr(server_args, f"{name}_size")) > 1:
                raise ConfigError(
                    f"--{name} {size} can be planned but not served yet: drop --{name}"
                )
        resolved = copy.copy(server_args)
        for name in self.set_by:
            setattr(resolved, name, getattr(self, name))
        resolved.served_model_name = server_args.model_name
        resolved.threads = server_args.threads or machine.default_threads()
        return resolved


class _Limit(NamedTuple):
    value: int
    set_by: str
    notice: str | None = None


def make_plan(
    server_args: ServerArgs,
    model_config: ModelConfig,
    memory_bytes: int,
    num_prompts: int | None = None,
) -> Plan:
    """Return a plan that holds every invariant, or raise a `ConfigError` that names a fix."""
    args = copy.copy(server_args)
    args.check()  # a field may have been set since the constructor ran
    _check_against_model(args, model_config)
    if num_prompts is not None and num_prompts < 1:
        raise ConfigError(f"--num-prompts must be above 0, not {num_prompts}")

    weights = footprint.weight_bytes(model_config, args.quantization) * args.dp_size
    processes = footprint.process_bytes(args)
    per_token = footprint.kv_bytes_per_token(model_config, args.tp_size)
    spare_tokens = _whole_pages((memory_bytes - weights - processes) // args.dp_size // per_token)
    if spare_tokens < PAGE_SIZE:
        fix = "" if args.quantization == "int4" else ", or shrink the weights with --quantization"
        raise ConfigError(
            f"the weights ({format_bytes(weights)}) and the processes ({format_bytes(processes)}) "
            f"leave no room for KV in {format_bytes(memory_bytes)} of memory: add memory{fix}"
        )

    pool = _given_pool(args, per_token, spare_tokens) or _pool_from_memory(
        args.context_length or model_config.max_context_length, args, spare_tokens
    )
    is_default = args.max_tokens == DEFAULT_MAX_TOKENS
    limits = {
        "max_running_requests": _running_requests(args, pool.value, num_prompts),
        "max_tokens": _Limit(args.max_tokens, "the default" if is_default else "--max-tokens"),
        "max_total_tokens": pool,
        "context_length": _context_length(args, model_config, pool),
    }
    pool_bytes = _round_up(pool.value, PAGE_SIZE) * per_token * args.dp_size
    return Plan(
        **{name: limit.value for name, limit in limits.items()},
        set_by={name: limit.set_by for name, limit in limits.items()},
        memory=Memory(memory_bytes, weights, processes, pool_bytes, per_token),
        notices=tuple(limit.notice for limit in limits.values() if limit.notice),
    )


def _check_against_model(args: ServerArgs, model: ModelConfig) -> None:
    for flag, given, most, what in (
        ("--context-length", args.context_length or 0, model.max_context_length, "positions"),
        ("--tp", args.tp_size, model.num_heads, "attention heads"),
        ("--pp", args.pp_size, model.num_layers, "layers"),
    ):
        if given > most:
            raise ConfigError(
                f"{flag} {given} exceeds the model's {most} {what}: use {most} or less"
            )
    for flag, tokens in (
        ("--context-length", args.context_length),
        ("--max-total-tokens", args.max_total_tokens),
    ):
        if tokens is not None and tokens < _SHORTEST_CONTEXT:
            raise ConfigError(f"{flag} {tokens} cannot hold a prompt and a reply: raise it")


def _given_pool(args: ServerArgs, per_token: int, spare_tokens: int) -> _Limit | None:
    tokens, gib = args.max_total_tokens, args.kv_cache_gb
    if gib is not None:
        held = _whole_pages(int(gib * GIB) // per_token)
        if held < (tokens or PAGE_SIZE):
            needed = _round_up(tokens or PAGE_SIZE, PAGE_SIZE) * per_token
            what = f"--max-total-tokens {tokens}" if tokens else "one page"
            raise ConfigError(
                f"--kv-cache-gb {gib:g} cannot hold {what}, which takes {format_bytes(needed)}: "
                "raise or drop --kv-cache-gb"
            )
        if tokens is None and held > spare_tokens:
            fits = spare_tokens * per_token * 1000 // GIB / 1000
            fix = f"use {fits:g} or less" if fits * GIB >= PAGE_SIZE * per_token else "drop it"
            raise ConfigError(
                f"--kv-cache-gb {gib:g} does not fit in memory beside the model: {fix}"
            )
        if tokens is None:
            return _Limit(held, "--kv-cache-gb")
    if tokens is not None and tokens > spare_tokens:
        raise ConfigError(
            f"--max-total-tokens {tokens} does not fit in memory beside the model: "
            f"use {spare_tokens} or less"
        )
    return None if tokens is None else _Limit(tokens, "--max-total-tokens")


def _pool_from_memory(context: int, args: ServerArgs, spare_tokens: int) -> _Limit:
    # The prefix cache fills whatever pool it gets, and the machine has other work to do.
    half = _round_up(spare_tokens // 2, PAGE_SIZE)
    if context <= half:
        return _Limit(half, "half of the spare memory")
    most = spare_tokens if args.context_length else _round_up(spare_tokens * 9 // 10, PAGE_SIZE)
    if context <= most:
        return _Limit(_round_up(context, PAGE_SIZE), "one full context")
    return _Limit(most, "the spare memory")


def _context_length(args: ServerArgs, model: ModelConfig, pool: _Limit) -> _Limit:
    holds = f"the KV pool holds {pool.value} tokens (set by {pool.set_by})"
    if args.context_length is not None:
        if args.context_length > pool.value:
            raise ConfigError(
                f"--context-length {args.context_length} does not fit, as {holds}: "
                f"use {pool.value} or less"
            )
        return _Limit(args.context_length, "--context-length")
    longest = model.max_context_length
    if longest <= pool.value:
        return _Limit(longest, "the model")
    notice = f"context_length is {pool.value}, not the model's {longest}, as {holds}"
    return _Limit(pool.value, "the KV pool", notice)


def _running_requests(args: ServerArgs, pool_tokens: int, num_prompts: int | None) -> _Limit:
    if args.max_running_requests is not None:
        return _Limit(args.max_running_requests, "--max-running-requests")
    tp = args.tp_size
    if num_prompts is None:
        wanted = max(pool_tokens // TOKENS_PER_REQUEST // tp, 1) * tp
        source = f"the KV pool, at {TOKENS_PER_REQUEST} tokens each"
    else:
        wanted, source = _round_up(num_prompts, tp), "the number of prompts"
    cap = args.max_tokens // tp * tp
    if wanted > cap:
        notice = (
            f"max_running_requests is {cap}, not {wanted}, as each request takes a token "
            f"of --max-tokens {args.max_tokens} per step"
        )
        return _Limit(cap, "the token budget", notice)
    if num_prompts not in (None, wanted):
        notice = (
            f"max_running_requests is {wanted}, not {num_prompts}, to be a multiple of --tp {tp}"
        )
        return _Limit(wanted, source, notice)
    return _Limit(wanted, source)


def _whole_pages(tokens: int) -> int:
    return tokens // PAGE_SIZE * PAGE_SIZE


def _round_up(value: int, step: int) -> int:
    return value + -value % step
