"""One file per family, and the parts that they are built from."""
