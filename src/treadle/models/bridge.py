"""Runs Llama on a CPU back end that has only the first op set."""

from types import SimpleNamespace
from typing import Any


def bridged(build: Any) -> Any:
    def old_build(packer: Any) -> Any:
        if hasattr(packer, "experts"):
            return build(packer)

        def stored(values: Any) -> Any:
            return SimpleNamespace(dtype="f32", slices=lambda: [(0, values.tobytes())])

        def matrix(parts: Any, bias: Any, activation: Any, gated: bool, min_bits: int) -> Any:
            biases, at = [], 0
            for part in parts if bias else ():
                biases.append(stored(bias[at : at + part.shape[0]]))
                at += part.shape[0]
            return packer.matrix(parts, biases, gated=gated, sensitive=min_bits > 4)

        model = build(SimpleNamespace(vector=lambda v: packer.vector(stored(v)), matrix=matrix))
        return SimpleNamespace(
            forward=lambda ops: model.forward(_new_ops(ops)), logits=model.logits
        )

    return old_build


def _new_ops(ops: Any) -> Any:
    return SimpleNamespace(
        embed=lambda table, scale, first: ops.embed(table),
        norm=lambda x, residual, norm: ops.norm(x, residual, norm.weight, norm.eps),
        linear=ops.linear,
        attention=lambda x, i, a: ops.attention(x, i, a.query_heads, a.rope, a.scale),
        take_rows=ops.take_rows,
        all_reduce=lambda x: x,
    )
