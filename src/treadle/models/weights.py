"""What an architecture loads its weights with."""

from treadle.backends.interface import Matrix, Packer, Vector
from treadle.models.checkpoint import Checkpoint


class Weights:
    """Finds a module's tensors by name, checks their shapes and has the back end pack them."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer, prefix: str = "") -> None:
        self._checkpoint = checkpoint
        self._packer = packer
        self._prefix = prefix

    def under(self, module: str) -> "Weights":
        return Weights(self._checkpoint, self._packer, f"{self._prefix}{module}.")

    def vector(self, module: str, size: int) -> Vector:
        return self._packer.vector(self._checkpoint.tensor(f"{self._prefix}{module}.weight", size))

    def matrix(
        self,
        rows_by_module: dict[str, int],
        columns: int,
        *,
        bias: bool = False,
        gated: bool = False,
        sensitive: bool = False,
    ) -> Matrix:
        """Fuse these modules, which read the same input, into one matrix."""
        modules = [(self._prefix + module, rows) for module, rows in rows_by_module.items()]
        find = self._checkpoint.tensor
        parts = [find(f"{module}.weight", rows, columns) for module, rows in modules]
        biases = [find(f"{module}.bias", rows) for module, rows in modules if bias]
        return self._packer.matrix(parts, biases, gated=gated, sensitive=sensitive)
