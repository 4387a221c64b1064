"""The errors that Treadle raises on purpose. Each message is one line that names the cause."""


class TreadleError(Exception):
    """The base of all of them."""


class ConfigError(TreadleError, ValueError):
    """Arguments that cannot work, alone or together. The CLI exits with status 2."""


class ModelError(TreadleError):
    """A model that cannot be found, read or run."""


class EngineError(TreadleError, RuntimeError):
    """The engine failed to start, died or is shut down."""


class RequestError(TreadleError, ValueError):
    """One request is refused or has failed. `param` names the field and `status` is HTTP's."""

    def __init__(
        self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = str(self)  # a plug-in may pass an exception, which could not be sent on
        self.param = param
        self.status = status
        self.code = code


class UnavailableError(RequestError, EngineError):
    """A request that the engine cannot take or finish: it is full, draining, stuck or gone."""

    def __init__(self, message: str, *, status: int = 503) -> None:
        super().__init__(message, status=status)


def install_hint(extra: str) -> str:
    """By path: the name `treadle` on a package index is not ours."""
    return f"in Treadle's source folder, run pip install '.[{extra}]'"
