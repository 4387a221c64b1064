"""A GGUF file's header, turned into the small files of a Hugging Face folder."""
