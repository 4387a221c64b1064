"""The tokenizer, the vocabulary and stop strings."""
