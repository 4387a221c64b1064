"""One file for each family. The registry finds every `Family` that is defined here."""
