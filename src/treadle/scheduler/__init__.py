"""What runs next. Integers only, no tensors."""
