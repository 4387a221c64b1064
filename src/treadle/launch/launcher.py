"""The one way in which an engine starts, whether under `Engine`, HTTP or gRPC."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.config.devices import choose_backend, memory_for_plan
from treadle.config.model_config import load_model_config
from treadle.config.model_files import fetch_metadata
from treadle.config.planner import make_plan
from treadle.config.port_args import PortArgs
from treadle.config.ranks import Ranks
from treadle.config.server_args import ServerArgs
from treadle.launch import hooks
from treadle.launch.supervisor import Supervisor
from treadle.models.registry import check_supported
from treadle.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from treadle.text.templates import TemplateManager
    from treadle.text.tokenizer_manager import TokenizerManager

logger = logging.getLogger(__name__)


class Launched(NamedTuple):
    """The planned arguments are `tokenizer_manager.server_args`."""

    tokenizer_manager: TokenizerManager
    template_manager: TemplateManager
    scheduler_infos: list[dict[str, Any]]
    port_args: PortArgs


def launch_subprocesses(
    server_args: ServerArgs,
    init_tokenizer_manager_func: hooks.InitTokenizerManager = hooks.init_tokenizer_manager,
    run_scheduler_process_func: hooks.RunSchedulerProcess = hooks.run_scheduler_process,
    run_detokenizer_process_func: hooks.RunDetokenizerProcess = hooks.run_detokenizer_process,
    *,
    _supervisor: Supervisor | None = None,
    _num_prompts: int | None = None,
    _while_loading: Callable[[ServerArgs, PortArgs], None] | None = None,
) -> Launched:
    """Plan the limits, start the processes and return once the model is loaded.

    The processes end with this one. On failure, none is left.
    """
    configure_logging(server_args.log_level)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    server_args = _planned(server_args, _num_prompts)
    supervisor = _supervisor or Supervisor()
    tokenizer_manager = None
    try:
        port_args = PortArgs.init_new(server_args)
        supervisor.own(Path(port_args.directory))
        # The weights take longest, so they load while this process does all the rest.
        arguments = (server_args, port_args)
        ready = supervisor.spawn("scheduler").ask(
            partial(hooks.scheduler_main, run_scheduler_process_func, *arguments, Ranks())
        )
        supervisor.spawn("detokenizer").tell(
            partial(hooks.detokenizer_main, run_detokenizer_process_func, *arguments)
        )
        if _while_loading:
            _while_loading(*arguments)
        tokenizer_manager, template_manager = init_tokenizer_manager_func(*arguments)
        scheduler_infos = [supervisor.wait_for(ready)]
    except BaseException:
        supervisor.close()
        if tokenizer_manager:
            tokenizer_manager.close()
        raise
    supervisor.failure.add_done_callback(
        lambda failure: tokenizer_manager.fail_from_thread(str(failure.result()))
    )
    return Launched(tokenizer_manager, template_manager, scheduler_infos, port_args)


def for_worker(port_args: PortArgs, number: int) -> PortArgs:
    """What a further worker gets. It differs from worker 0's in the address for replies."""
    return replace(port_args, tokenizer_ipc_name=f"{port_args.tokenizer_worker_ipc_name}-{number}")


def _planned(server_args: ServerArgs, num_prompts: int | None) -> ServerArgs:
    if server_args.enable_trace:
        from treadle.telemetry.trace_settings import check_trace_settings

        check_trace_settings(server_args.otlp_traces_endpoint)
    model_config = load_model_config(fetch_metadata(server_args.model_path, server_args.revision))
    server_args = choose_backend(server_args, model_config)
    memory = memory_for_plan(server_args, model_config)
    plan = make_plan(server_args, model_config, memory, num_prompts)
    planned = plan.apply(server_args)
    check_supported(model_config)
    for notice in plan.notices:
        logger.warning("%s", notice)
    return planned
