"""The stages that a sentence-transformers folder puts after its model."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle.checkpoint.json_file import read_json
from treadle.errors import ModelError

MODULES = "modules.json"
MODEL_SETTINGS, LIBRARY_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_WITHOUT_SETTINGS = ("Transformer", "Normalize")


class Stage(NamedTuple):
    kind: str  # its class, without the package, which has moved between versions
    folder: str

    @property
    def settings_file(self) -> str:
        return f"{self.folder}/config.json"


def read_stages(folder: Path) -> list[Stage]:
    """There are none in a folder of another kind."""
    stages = []
    for entry in read_json(folder / MODULES, optional=True, kind=list):
        if not (isinstance(entry, dict) and isinstance(entry.get("type"), str)):
            raise ModelError(f"{MODULES} must list objects with a type, not {entry!r:.80}")
        path = PurePosixPath(str(entry.get("path") or ""))
        if path.is_absolute() or ".." in path.parts:
            raise ModelError(f"{MODULES} names {str(path)!r}, which is outside the model's folder")
        stages.append(Stage(entry["type"].rpartition(".")[2], str(path)))
    return stages


def stage_files(folder: Path) -> list[str]:
    """The small files that `modules.json` calls for."""
    stages = read_stages(folder)
    own = [stage.settings_file for stage in stages if stage.kind not in _WITHOUT_SETTINGS]
    return [MODEL_SETTINGS, LIBRARY_SETTINGS, *own] if stages else []
