"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import ModelError

WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is missing reads as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ModelError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def fetch_metadata(model_path: str, revision: str | None = None) -> Path:
    """Return a folder with the model's small files. A cached model needs no network."""
    folder = Path(model_path).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError(f"--revision needs a hub id, but {model_path} is a folder")
        return folder
    if folder.exists():
        raise ModelError(f"{model_path} is a file: name the model's folder or its hub id")
    if not _HUB_ID.fullmatch(model_path):
        raise ModelError(f"{model_path!r} is neither a folder nor a hub id")
    return _cached_snapshot(model_path, revision) or _download(model_path, revision, METADATA_FILES)


def fetch_weights(model_path: str, revision: str | None = None) -> list[Path]:
    """Return the checkpoint's safetensors files, downloading those that are not here yet."""
    folder = fetch_metadata(model_path, revision)
    weight_map = read_json(folder / WEIGHT_INDEX, optional=True).get("weight_map") or {}
    names = sorted(set(weight_map.values())) or [SINGLE_WEIGHT_FILE]
    missing = [name for name in names if not (folder / name).is_file()]
    if missing and not Path(model_path).expanduser().is_dir():
        _download(model_path, folder.name, missing)  # a snapshot is named after its commit
    for name in names:
        if not (folder / name).is_file():
            raise ModelError(f"{model_path} has no {name}; only safetensors weights are read")
    return [folder / name for name in names]


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    # Importing the hub client and asking the hub would be a good part of the start-up time.
    cache_home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{cache_home}/huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE", f"{home}/hub")).expanduser()
    root = cache / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / (revision or "main")
    snapshot = root / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)
    # Another program may have cached a part of the model only.
    needed = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    has_weights = (snapshot / SINGLE_WEIGHT_FILE).exists() or (snapshot / WEIGHT_INDEX).exists()
    return snapshot if has_weights and all((snapshot / name).exists() for name in needed) else None


def _download(repo: str, revision: str | None, names: Iterable[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _one_line_hub_errors(repo, revision):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(names)))


@contextmanager
def _one_line_hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{repo} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repo} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{repo} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # the client raises OS, HTTP and validation errors alike
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{repo} is not a folder and cannot be downloaded: {reason}") from None
