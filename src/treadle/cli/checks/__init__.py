"""The checks of `treadle check`. Each module has functions from an engine to findings."""
