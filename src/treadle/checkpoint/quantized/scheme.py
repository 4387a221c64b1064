"""What `quantization_config` says that the tensors' own names and shapes do not."""

from dataclasses import dataclass
from typing import Any

from treadle.errors import ModelError

_WORKING = (
    "AWQ, GPTQ and compressed-tensors in 4 or 8 bits, FP8, MXFP4, a GGUF file, "
    "or the 16-bit checkpoint with --quantization would work"
)
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mixed-precision", "dense", None),
)


@dataclass(frozen=True)
class Scheme:
    method: str
    group_sizes: tuple[int, ...] = ()  # any that it names; a module's is that which fits its scales
    # These three are GPTQ's.
    is_symmetric: bool = False
    is_shuffled: bool = False
    zeros_less_one: bool = False


def read_scheme(config: dict[str, Any]) -> Scheme:
    """Raise `ModelError` for what cannot be run."""
    method = _setting(
        config, "quant_method", "awq", "gptq", "auto-round", "compressed-tensors", "fp8", "mxfp4"
    )
    if method == "auto-round":
        method = _AUTO_ROUND[_setting(config, "packing_format", *_AUTO_ROUND)]
    sizes = tuple(
        n
        for key in ("group_size", "weight_block_size", "block_structure")
        for n in _found(config, key)
        if type(n) is int and n > 0
    )
    if method == "awq":
        _setting(config, "bits", 4, None)
        _setting(config, "version", "gemm", None)
    elif method == "compressed-tensors":
        _check_compressed(config)
    elif method == "gptq":
        _setting(config, "bits", 4, 8)
        _setting(config, "is_marlin_format", False, None)
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        is_first_version = _setting(config, key, "gptq", "gptq_v2", None) != "gptq_v2"
        is_symmetric, is_shuffled = all(_found(config, "sym")), any(_found(config, "desc_act"))
        return Scheme(method, sizes, is_symmetric, is_shuffled, is_first_version)
    return Scheme(method, sizes)


def unsupported(what: str) -> ModelError:
    return ModelError(f"{what}, which is not supported; {_WORKING}")


def _check_compressed(config: dict[str, Any]) -> None:
    for name in _found({**config, "sparsity_config": None}, "format"):
        _setting({"format": name}, "format", *_COMPRESSED_FORMATS)
    if config.get("transform_config"):
        raise unsupported("quantization_config has a transform_config")
    for name in _found(config.get("sparsity_config"), "format"):
        _setting({"sparsity_config.format": name}, "sparsity_config.format", "dense")
    for bits in _found(_found(config, "weights"), "num_bits"):
        _setting({"num_bits": bits}, "num_bits", 4, 8)


def _setting(config: dict[str, Any], key: str, *allowed: object) -> Any:
    value = config.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise unsupported(f"quantization_config has {value!r:.60} for {key}")
    return value


def _found(config: object, key: str) -> list[Any]:
    """Every value under this key, since modules may have settings of their own."""
    if isinstance(config, list):
        return [value for item in config for value in _found(item, key)]
    if not isinstance(config, dict):
        return []
    own = config.get(key)
    values = own if isinstance(own, list) else [] if own is None else [own]
    return values + _found(list(config.values()), key)
