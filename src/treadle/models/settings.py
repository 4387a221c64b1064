"""The keys of `config.json`, read with errors that name them."""

from typing import TYPE_CHECKING, Any

from treadle.errors import ModelError

if TYPE_CHECKING:
    from treadle.checkpoint.gguf.header import Header

FULL, SLIDING = "full_attention", "sliding_attention"


class Settings(dict[str, Any]):
    """The keys of `config.json`; of a multimodal model, those of its text part. None is null."""

    gguf: "Header | None" = None  # if they come from a GGUF file

    @property
    def name(self) -> str:
        return str(self.get("architecture") or self.get("model_type") or "this model")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._required(key, default)
        if type(value) is not int or value < least:
            raise ModelError(f"{key} in config.json must be an integer from {least}, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise ModelError(f"{key} in config.json must be a number from 0, not {value!r}")
        return float(value)

    def table(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise ModelError(f"{key} in config.json must be an object, not {value!r}")
        return without_nulls(value)

    def sequence(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise ModelError(f"{key} in config.json must be a list, not {value!r}")
        return value

    def _required(self, key: str, default: object) -> Any:
        if key not in self and default is None:
            raise ModelError(f"{self.name} is not supported: config.json has no {key}")
        return self.get(key, default)


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
