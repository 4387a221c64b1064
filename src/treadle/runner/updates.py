"""Changes of weights or adapters that take effect on several ranks or replicas, or on none."""

from collections.abc import Callable
from functools import partial

from treadle.errors import EngineError, ModelError, TreadleError
from treadle.runner.interface import Runner

# Takes why this party cannot update, or None. Returns the same for all parties together.
Agree = Callable[[str | None], str | None]


def update_together(runner: Runner, model_path: str, agree: Agree) -> None:
    change_together(partial(runner.update_weights, model_path), model_path, agree)


def change_together(change: Callable[[Callable[[], None]], None], path: str, agree: Agree) -> None:
    """Call `agree` exactly once. Raise `ModelError` if all stay as they were.

    `change` calls its argument once it is ready, and goes on only if that does not raise.
    """
    verdicts: list[str | None] = []

    def confirm() -> None:
        verdicts.append(None)  # so that `agree` is not called again if it raises
        verdicts[0] = agree(None)
        if verdicts[0]:
            raise ModelError(verdicts[0])

    try:
        change(confirm)
    except EngineError:
        raise
    except Exception as error:  # no path and no file may end a server that still has its weights
        is_ours = isinstance(error, TreadleError)
        reason = str(error) if is_ours else f"cannot load {path}: {error!r}"
        if not verdicts:
            agree(reason)
        elif not verdicts[0]:
            raise EngineError(f"the update was agreed on, but then: {reason}") from error
        raise ModelError(reason) from error
