"""LoRA adapters, written by PEFT."""

import json

import torch
import transformers


def write_adapter(base, folder, seed=0, prompt=(1, 2), **settings):
    """Return PEFT's logprobs after each token of the prompt but the last."""
    import peft

    [name] = json.loads((base / "config.json").read_text())["architectures"]
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, name).from_pretrained(base, dtype=torch.float32, **options)
    torch.manual_seed(seed)
    usual = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for key, tensor in model.named_parameters():
        if "lora_" in key:  # so that bf16 holds them exactly
            tensor.data = (tensor.data / 2).bfloat16().float()
    model.save_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor([list(prompt)])).logits[0, :-1].log_softmax(-1).numpy()
