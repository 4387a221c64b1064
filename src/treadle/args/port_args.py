"""The addresses at which one engine's processes reach each other."""

import os
import tempfile
from dataclasses import dataclass
from typing import Self

from treadle.args.server_args import ServerArgs
from treadle.errors import EngineError

# A Unix socket's path holds 107 bytes on Linux and 103 on macOS. This leaves room for our names.
_LONGEST_PARENT = 60


@dataclass(frozen=True)
class PortArgs:
    """ZeroMQ addresses of Unix sockets, in a directory that only this user can enter."""

    directory: str
    scheduler_input_ipc_name: str
    detokenizer_ipc_name: str
    tokenizer_ipc_name: str  # where this process's tokenizer manager gets its replies
    # With several workers: the stem of their reply addresses.
    tokenizer_worker_ipc_name: str | None = None
    # Ranks use TCP: on this address, and on several nodes with a store on node 0 to meet at.
    rank_host: str = "127.0.0.1"
    store_address: tuple[str, int] | None = None

    @classmethod
    def init_new(cls, server_args: ServerArgs) -> Self:
        """Make the directory. The supervisor removes it."""
        try:
            fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_PARENT
            directory = tempfile.mkdtemp(prefix="treadle-", dir=None if fits else "/tmp")  # 0700
        except OSError as error:
            raise EngineError(f"the sockets need a short, writable $TMPDIR: {error}") from None
        has_workers = server_args.tokenizer_worker_num > 1
        return cls(
            directory=directory,
            scheduler_input_ipc_name=f"ipc://{directory}/scheduler",
            detokenizer_ipc_name=f"ipc://{directory}/detokenizer",
            tokenizer_ipc_name=f"ipc://{directory}/tokenizer",
            tokenizer_worker_ipc_name=f"ipc://{directory}/worker" if has_workers else None,
        )

    def replica_address(self, dp_rank: int) -> str:
        """With several replicas, a router is at `scheduler_input_ipc_name` and each has its own."""
        return f"{self.scheduler_input_ipc_name}-{dp_rank}"
