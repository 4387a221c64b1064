"""Weight updates that take effect on several ranks or replicas, or on none."""

from collections.abc import Callable

from treadle.errors import EngineError, ModelError, TreadleError
from treadle.runner.interface import Runner

# Takes why this party cannot update, or None. Returns the same for all parties together.
Agree = Callable[[str | None], str | None]


def update_together(runner: Runner, model_path: str, agree: Agree) -> None:
    """Call `agree` exactly once. Raise `ModelError` if all keep their weights."""
    verdicts: list[str | None] = []

    def confirm() -> None:
        verdicts.append(agree(None))
        if verdicts[0]:
            raise ModelError(verdicts[0])

    try:
        runner.update_weights(model_path, confirm)
    except EngineError:
        raise
    except TreadleError as error:
        if not verdicts:
            agree(str(error))
        elif not verdicts[0]:
            raise EngineError(f"the others have new weights, but here: {error}") from error
        raise ModelError(str(error)) from error
