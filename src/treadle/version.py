"""The installed version."""

from importlib.metadata import PackageNotFoundError, version


def treadle_version() -> str:
    try:
        return version("treadle")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"
