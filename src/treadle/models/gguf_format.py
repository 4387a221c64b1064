"""How a family is kept in GGUF files. What is here is llama.cpp's usual way."""

import math
import re
from collections import Counter
from typing import Any, ClassVar

from treadle.backends.interface import StoredTensor
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.models.gguf_pooling import classifier_settings
from treadle.models.gguf_rope import ROPE_TABLES, rope_settings

Names = dict[str, str]  # of tensors in a file, with those in a Hugging Face checkpoint


def weights(**modules: str) -> Names:
    return {f"{own}.weight": f"{usual}.weight" for own, usual in modules.items()}


def biases(names: Names) -> Names:
    """Of the modules that have these weights."""
    return {_bias_of(own): _bias_of(usual) for own, usual in names.items()}


def with_biases(names: Names) -> Names:
    return names | biases(names)


def experts(module: str) -> Names:
    """Each is a stack of all the layer's experts."""
    parts = ("gate", "up", "gate_up", "down")
    return {f"ffn_{part}_exps.weight": f"{module}.{part}_proj" for part in parts}


def _bias_of(name: str) -> str:
    return name.removesuffix("weight") + "bias" if name.endswith(".weight") else f"{name}_bias"


QKV = weights(attn_q="self_attn.q_proj", attn_k="self_attn.k_proj", attn_v="self_attn.v_proj")
ATTENTION = QKV | weights(attn_output="self_attn.o_proj")
MLP = weights(ffn_gate="mlp.gate_proj", ffn_up="mlp.up_proj", ffn_down="mlp.down_proj")
NORMS = weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
HEAD_NORMS = weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
EXPERTS = experts("mlp.experts") | weights(ffn_gate_inp="mlp.gate")
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.*)", re.DOTALL)
# Ollama's files hold the whole checkpoint: vision and audio towers, and MTP heads.
_OTHER_PARTS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


class GgufFormat:
    """A family subclasses it where its keys or tensors differ by more than their names."""

    outer: ClassVar[Names] = weights(
        token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head"
    )
    layers_name: ClassVar[str] = "model.layers"
    rotates_whole_heads: ClassVar[bool] = True
    assumed: ClassVar[dict[str, Any]] = {}  # keys that some files leave out
    spellings: ClassVar[Names] = {}  # keys as some files have them, with the usual ones

    def __init__(self, *names: str, architecture: str, layer: Names, **implied: Any) -> None:
        """`names` are its files' `general.architecture`. No file states what is `implied`."""
        self.names, self._architecture = names, architecture
        self._layer, self._implied = layer, implied

    def __set_name__(self, family: Any, _: str) -> None:
        self.model_type: str = family.model_type

    def reads(self, header: Header) -> bool:
        has_experts = header.own("expert_count", int, 0) > 0
        may_have_experts = "ffn_down_exps.weight" in self._layer
        return header.architecture in self.names and has_experts <= may_have_experts

    def config(self, header: Header) -> dict[str, Any]:
        """What `config.json` would hold. Whatever is not supported is a `ModelError` here."""
        prefix, values = f"{header.architecture}.", header.values
        for own, usual in self.spellings.items():
            if prefix + own in values:
                values.setdefault(prefix + usual, values[prefix + own])
        for key, value in self.assumed.items():
            values.setdefault(prefix + key, value)
        architecture, settings = self._architecture, self.settings(header)
        if classifier := self.classifier_settings(header):
            architecture = re.sub(r"For[A-Z]\w+$|Model$", "ForSequenceClassification", architecture)
        identity = {"model_type": self.model_type, "architectures": [architecture]}
        causal = {"is_causal": header.own("attention.causal", bool, True)}
        return identity | causal | self._implied | classifier | settings

    def classifier_settings(self, header: Header) -> dict[str, Any]:
        return classifier_settings(header)

    def settings(self, header: Header) -> dict[str, Any]:
        tensors, head_dim = self.tensors(header), self.head_dim(header)
        table, heads = tensors.get(self.outer["token_embd.weight"]), self.heads(header)
        if not table:
            raise header.error("has no tensor token_embd.weight")
        rotated = header.size("rope.dimension_count", head_dim)
        if header.size("attention.value_length", head_dim) != head_dim:
            raise header.error("has an attention.value_length of its own, which is not supported")
        if rotated > head_dim or (rotated < head_dim and self.rotates_whole_heads):
            raise header.error(
                "has a rope.dimension_count other than its heads' width, which is not supported"
            )
        biased = {
            name.split(".")[3] for name in tensors if re.search(r"\d\.\w+\..*proj\.bias", name)
        }
        return self._expert_settings(header) | {
            "vocab_size": table.shape[0],
            "hidden_size": header.size("embedding_length"),
            "intermediate_size": self.mlp_size(header),
            "num_hidden_layers": self.layer_count(header),
            "num_attention_heads": heads,
            "num_key_value_heads": max(header.per_layer("attention.head_count_kv", heads)),
            "head_dim": head_dim,
            "max_position_embeddings": header.size("context_length"),
            "rms_norm_eps": header.own("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": rope_settings(header, rotated, head_dim),
            "attention_bias": "self_attn" in biased,
            "mlp_bias": "mlp" in biased,
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "dtype": _float_type(tensors),
        }

    def layer_count(self, header: Header) -> int:
        """The layers of an MTP head come after these."""
        return len(header.per_layer("block_count")) - header.own("nextn_predict_layers", int, 0)

    def heads(self, header: Header) -> int:
        if (heads := max(header.per_layer("attention.head_count"))) < 1:
            raise header.error("is damaged: it has no attention heads")
        return heads

    def head_dim(self, header: Header) -> int:
        even = header.size("embedding_length") // self.heads(header)
        return header.size("attention.key_length", even)

    def mlp_size(self, header: Header) -> int | None:
        """The first layer's. Any other that the family does not expect fails on its tensors."""
        return header.per_layer("feed_forward_length", 0)[0] or None

    def tensors(self, header: Header) -> dict[str, TensorInfo]:
        """By Hugging Face names. One that would go unused means other maths, so it is an error."""
        found: dict[str, TensorInfo] = {}
        count = self.layer_count(header)
        for name, info in header.tensors.items():
            names, prefix, parts = self.outer, "", {name: info}
            if name.startswith(_OTHER_PARTS) or name in ROPE_TABLES:
                continue
            if in_layer := _IN_LAYER.fullmatch(name):
                if count <= (index := int(in_layer[1])) < header.size("block_count"):
                    continue
                names, prefix = self._layer if index < count else {}, f"{self.layers_name}.{index}."
                parts = self.unfused(header, index, in_layer[2], info) if names else parts
            if not parts.keys() <= names.keys():
                kind = header.architecture
                raise header.error(f"has the tensor {name!r}, which is not supported in {kind}")
            found |= {prefix + names[own]: part for own, part in parts.items()}
        return found

    def unfused(
        self, header: Header, index: int, name: str, info: TensorInfo
    ) -> dict[str, TensorInfo]:
        """The tensors that one of a layer holds, as the converter can join several."""
        module, _, kind = name.partition(".")
        if module != "attn_qkv" or name in self._layer:
            return {name: info}
        heads = self.heads(header)
        kv_heads = header.per_layer("attention.head_count_kv", heads)[index]
        width = info.shape[0] // (heads + 2 * max(kv_heads, 0))
        parts = info.split(heads * width, kv_heads * width, kv_heads * width)
        return {f"attn_{x}.{kind}": part for x, part in zip("qkv", parts, strict=True)}

    def stored_name(self, name: str) -> str:
        """For messages."""
        index, _, rest = name.removeprefix(f"{self.layers_name}.").partition(".")
        names, prefix = (self._layer, f"blk.{index}.") if index.isdecimal() else (self.outer, "")
        wanted = rest if prefix else name
        return next((prefix + own for own, usual in names.items() if usual == wanted), name)

    def view(self, header: Header, name: str, tensor: StoredTensor) -> StoredTensor:
        """The tensor of this name as a Hugging Face checkpoint holds it."""
        return tensor

    def _expert_settings(self, header: Header) -> dict[str, Any]:
        if not header.own("expert_count", int, 0):
            return {}
        return {
            "num_experts": header.size("expert_count"),
            "num_experts_per_tok": header.size("expert_used_count"),
            "moe_intermediate_size": header.size(
                "expert_feed_forward_length", self.mlp_size(header)
            ),
        }


def _float_type(tensors: dict[str, TensorInfo]) -> str:
    """That of most matrices. For blocks it is the one whose range suits every model."""
    counts: Counter[str] = Counter()
    for info in tensors.values():
        if len(info.shape) > 1:
            counts[info.dtype] += math.prod(info.shape[:-2])
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"f16": "float16", "f32": "float32"}.get(commonest, "bfloat16")
