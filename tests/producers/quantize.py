"""Quantizes a model with the real tools: `quantize.py MODEL OUTPUT_FOLDER [RECIPE ...]`.

It runs in the producers' own environment. Beside each checkpoint it saves `logprobs.npy`: what the
producer's own reading of the weights gives for `prompt.json`. `tiny` is a one-layer random Llama.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

if os.cpu_count() < 4:  # GPTQModel cannot be imported with fewer
    os.cpu_count = lambda: 4

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A treadle is a lever worked by the foot. It turned the wheels of lathes, looms and sewing "
    "machines long before there were motors, and it left both hands free for the work."
)


def write_tiny(folder):
    torch.manual_seed(0)
    shape = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    config = transformers.LlamaConfig(**shape, **heads, tie_word_embeddings=True)
    config.initializer_range = 0.12
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def load(source, dtype=torch.bfloat16, **options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def with_weights_of(quantized, source):
    """Without the rounding of activations that a W8A8 scheme asks for."""
    plain = load(source, torch.float32)
    weights = {name.replace(".orig_layer", ""): it for name, it in quantized.state_dict().items()}
    plain.load_state_dict({name: weights[name].float() for name in plain.state_dict()})
    return plain


def llm_compressor(scheme, source, output, _, **changes):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights = type(group.weights)(**group.weights.model_dump() | changes)
    if "block_structure" in changes:
        group.input_activations = None
    model = load(source)
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, pipeline="datafree")
    model.save_pretrained(output, save_compressed=True)
    expanded = transformers.CompressedTensorsConfig(run_compressed=False)
    return with_weights_of(load(output, quantization_config=expanded), source)


def auto_round(file_format, source, output, _, **settings):
    from auto_round import AutoRound

    def run(kind, folder):
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "model_free": False}
        tool = AutoRound(load(source), tokenizer, **options, **settings)
        return tool.quantize_and_save(str(folder), format=kind)[0]

    run(file_format, output)
    return with_weights_of(run("fake", output.with_name("unpacked")), source)


def gptqmodel(source, output, prompt, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    samples = np.random.default_rng(0).choice(prompt, (4, 200)).tolist()
    model.quantize(
        [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples],
        backend=BACKEND.TORCH,
    )
    model.save(str(output))
    saved, plain = (
        GPTQModel.load(str(output), device="cpu", backend=BACKEND.TORCH).model,
        load(source, torch.float32),
    )
    for name, module in saved.named_modules():
        if hasattr(module, "qweight"):
            plain.get_submodule(name).weight.data = module.dequantize_weight().T.float()
    return plain


RECIPES = {
    "w4a16": partial(llm_compressor, "W4A16", group_size=64),
    "w4a16-zeros": partial(llm_compressor, "W4A16_ASYM", group_size=32),
    "w8a16-zeros": partial(
        llm_compressor, "W8A16", symmetric=False, strategy="channel", group_size=None
    ),
    "w8a8": partial(llm_compressor, "W8A8"),
    "fp8-channels": partial(llm_compressor, "FP8_DYNAMIC"),
    "fp8-tensors": partial(llm_compressor, "FP8_DYNAMIC", strategy="tensor"),
    "fp8-blocks": partial(llm_compressor, "FP8_BLOCK", block_structure=[32, 64]),
    "mxfp4": partial(llm_compressor, "MXFP4A16"),
    "fp8": partial(auto_round, "fp8", scheme="FP8_BLOCK"),
    "awq": partial(auto_round, "auto_awq", bits=4, group_size=64, sym=False),
    "gptq": partial(auto_round, "auto_gptq", bits=4, group_size=128, sym=True),
    "auto-round": partial(auto_round, "auto_round", bits=4, group_size=32, sym=True),
    "gptq-act-order": partial(
        gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, act_group_aware=False
    ),
    "gptq-v2-8-bits": partial(gptqmodel, bits=8, group_size=64, sym=False, format="gptq_v2"),
}
KEPT = ("config.json", "model.safetensors", "model.safetensors.index.json")


def main(source, root, *names):
    with TemporaryDirectory() as scratch:
        if source == "tiny":
            write_tiny(source := Path(scratch, "tiny"))
            prompt = np.random.default_rng(0).integers(0, 32, 24).tolist()
        else:
            prompt = AutoTokenizer.from_pretrained(TOKENIZER)(TEXT).input_ids
        Path(root).mkdir(parents=True, exist_ok=True)
        Path(root, "prompt.json").write_text(json.dumps(prompt))
        for name in names or RECIPES:
            model = RECIPES[name](source, output := Path(scratch, name, "output"), prompt)
            (target := Path(root, name)).mkdir(exist_ok=True)
            for file in output.rglob("*"):
                if file.name in KEPT or file.suffix == ".safetensors":
                    (target / file.name).write_bytes(file.read_bytes())
            with torch.no_grad():
                logits = model(torch.tensor([prompt])).logits[0, :-1]
            np.save(target / "logprobs.npy", logits.log_softmax(-1).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
