"""A request's life in a tokenizer worker and in the detokenizer."""
