import dataclasses
import stat
import tempfile
from pathlib import Path

import pytest

from treadle.config.port_args import PortArgs
from treadle.config.server_args import ServerArgs
from treadle.ipc import Receiver
from treadle.messages import Cancel


@pytest.mark.parametrize("workers", [1, 2])
def test_sockets_are_private_and_the_workers_name_exists_only_for_several(workers):
    ports = PortArgs.init_new(ServerArgs("m", tokenizer_worker_num=workers))
    assert stat.S_IMODE(Path(ports.directory).stat().st_mode) == 0o700
    assert (ports.tokenizer_worker_ipc_name is not None) == (workers > 1)
    addresses = [name for name in dataclasses.astuple(ports)[1:] if name]
    assert len(set(addresses)) == len(addresses)
    assert all(name.startswith(f"ipc://{ports.directory}/") for name in addresses)
    ports.remove()
    assert not Path(ports.directory).exists()


def test_a_temporary_directory_too_long_for_a_socket_is_avoided(tmp_path, monkeypatch):
    deep = tmp_path / ("é" * 55)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    ports = PortArgs.init_new(ServerArgs("m"))
    receiver = Receiver(ports.detokenizer_ipc_name, Cancel)
    assert Path(ports.directory, "detokenizer").is_socket()
    receiver.close()
    ports.remove()
