"""The hub, safetensors and GGUF: from files to named tensors and settings."""
