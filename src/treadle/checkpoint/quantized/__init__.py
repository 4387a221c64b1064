"""Safetensors that are already quantized, as block types that the back ends know."""
