import dataclasses
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.errors import EngineError
from treadle.ipc import Receiver
from treadle.messages import Cancel


@pytest.mark.parametrize("workers", [1, 2])
def test_sockets_are_private_and_the_workers_name_exists_only_for_several(workers):
    ports = PortArgs.init_new(ServerArgs("m", tokenizer_worker_num=workers))
    assert stat.S_IMODE(Path(ports.directory).stat().st_mode) == 0o700
    assert (ports.tokenizer_worker_ipc_name is not None) == (workers > 1)
    addresses = [v for k, v in dataclasses.asdict(ports).items() if v and k.endswith("_ipc_name")]
    assert len(set(addresses)) == len(addresses)
    assert all(name.startswith(f"ipc://{ports.directory}/") for name in addresses)
    shutil.rmtree(ports.directory)


def test_a_temporary_directory_too_long_for_a_socket_is_avoided(tmp_path, monkeypatch):
    deep = tmp_path / ("é" * 55)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    ports = PortArgs.init_new(ServerArgs("m"))
    receiver = Receiver(ports.detokenizer_ipc_name, Cancel)
    assert Path(ports.directory, "detokenizer").is_socket()
    receiver.close()
    shutil.rmtree(ports.directory)


def test_a_temporary_directory_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    with pytest.raises(EngineError, match=r"writable \$TMPDIR"):
        PortArgs.init_new(ServerArgs("m"))
