"""An architecture from outside: SmolLM3, a Llama that leaves RoPE out of some layers.

python examples/add_smollm3.py HuggingFaceTB/SmolLM3-3B
"""

from treadle import ServerArgs, launch_server, register_model
from treadle.modeling import Decoder, Mlp, PreNormLayer, SelfAttention


class SmolLm3(Decoder):
    def layer(self, weights):
        settings = weights.config.raw
        attention = SelfAttention.load(
            weights.under("self_attn"),
            bias=settings.get("attention_bias", False),
            rope=bool(settings["no_rope_layers"][weights.index]),  # 1 stands for "has RoPE"
        )
        mlp = Mlp.load(weights.under("mlp"), bias=settings.get("mlp_bias", False))
        return PreNormLayer(
            weights.norm("input_layernorm"),
            attention,
            weights.norm("post_attention_layernorm"),
            mlp,
        )


if __name__ == "__main__":
    register_model("smollm3", SmolLm3)
    launch_server(ServerArgs.from_argv())
