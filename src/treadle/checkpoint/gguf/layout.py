"""What a GGUF file's tensors are called in a Hugging Face checkpoint, and their size in memory."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from treadle.checkpoint.gguf.header import Header, TensorInfo

ROPE_DIVISORS = "rope_freqs.weight"
_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_QKV = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj"}
_ATTENTION = _QKV | {"attn_output": "self_attn.o_proj"}
_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERTS = {f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")}
_QWEN3 = _ATTENTION | _NORMS | _HEAD_NORMS
# Of each architecture's layer: the modules with a weight, and those that may have a bias.
_LAYERS = {
    "llama": (_ATTENTION | _NORMS | _MLP, _ATTENTION | _MLP),
    "qwen2": (_ATTENTION | _NORMS | _MLP, _QKV),
    "qwen3": (_QWEN3 | _MLP, _ATTENTION),
    "qwen3moe": (_QWEN3 | _EXPERTS | {"ffn_gate_inp": "mlp.gate"}, _ATTENTION),
}
# Of each block type: the bits kept of a code, whether scales cover 16 values, and any offsets.
_CODINGS = {
    "q8_0": (8, False, False),
    "q4_0": (4, False, False),
    "q4_1": (4, False, True),
    "q5_0": (5, False, False),
    "q5_1": (5, False, True),
    "q2_k": (4, True, True),
    "q3_k": (4, True, False),
    "q4_k": (4, False, True),
    "q5_k": (5, False, True),
    "q6_k": (6, True, False),
}
_FUSED = re.compile(r"\b([qkv]|(gate|up))_proj\.weight")


def rename_tensors(header: Header, architecture: str) -> dict[str, TensorInfo]:
    """A tensor that would go unused means other maths, so it is an error as a missing one is."""
    weights, biases = _LAYERS[architecture]
    left = {name: info for name, info in header.tensors.items() if name != ROPE_DIVISORS}
    renamed, missing = {}, []

    def move(name: str, new_name: str, *, needed: bool) -> None:
        if name in left:
            renamed.update(_unstacked(new_name, left.pop(name)))
        elif needed:
            missing.append(name)

    for name, new_name in _OUTER.items():
        move(name, new_name, needed=name != "output.weight")
    for layer in range(min(header.get(f"{architecture}.block_count", int), len(header.tensors))):
        for suffix, modules in (("weight", weights), ("bias", biases)):
            for module, new_module in modules.items():
                new_name = f"model.layers.{layer}.{new_module}.{suffix}"
                move(f"blk.{layer}.{module}.{suffix}", new_name, needed=suffix == "weight")
    if left:
        raise header.error(
            f"has the tensor {min(left)!r}, which is not supported in {architecture}"
        )
    if missing:
        raise header.error(f"has no tensor {missing[0]}")
    return renamed


def _unstacked(name: str, info: TensorInfo) -> dict[str, TensorInfo]:
    """One tensor holds the matrices of all experts."""
    if "{}" not in name:
        return {name: info}
    count, size = info.shape[0], info.size // info.shape[0]
    one = replace(info, shape=info.shape[1:], size=size)
    return {name.format(at): replace(one, offset=info.offset + at * size) for at in range(count)}


def packed_bytes(tensors: dict[str, TensorInfo]) -> int:
    """What the CPU back end makes of them. Fused projections take a form that holds each."""
    matrices = defaultdict(list)
    for name, info in tensors.items():
        matrices[_FUSED.sub(lambda found: "gated" if found[2] else "qkv", name)].append(info)
    return sum(
        sum(math.prod(part.shape) for part in parts) * _bits({part.dtype for part in parts}) // 256
        for parts in matrices.values()
    )


def _bits(dtypes: set[str]) -> int:
    """For 32 weights."""
    if not dtypes <= _CODINGS.keys():
        return 32 * (16 if dtypes in ({"f16"}, {"bf16"}) else 32)
    codings: Iterable[tuple[int, ...]] = zip(*(_CODINGS[dtype] for dtype in dtypes), strict=True)
    bits, halves, offsets = map(max, codings)
    return 32 * bits + 16 * (1 + halves) * (1 + offsets)
