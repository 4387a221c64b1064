"""The Hugging Face hub and its cache. The client is slow to import, so each use imports it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from treadle.errors import ModelError

REPO_ID = r"(?:\w[\w.-]*/)?\w[\w.-]*"


def cache_folder(variable: str, name: str) -> Path:
    """One of the client's caches, by the variable that moves it and its usual name."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache_home}/huggingface"
    return Path(os.environ.get(variable) or f"{home}/{name}").expanduser().absolute()


def snapshot_folder(repo: str, revision: str | None) -> Path:
    """Where the cache has this revision's files, if it has any. Its name is the commit."""
    root = cache_folder("HF_HUB_CACHE", "hub") / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / (revision or "main")
    return root / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)


def remember_commit(repo: str, revision: str | None, commit: str) -> None:
    """Note what a branch or tag means now, as the client does when it downloads by that name."""
    snapshot = snapshot_folder(repo, commit)
    ref = snapshot.parent.parent / "refs" / (revision or "main")
    scratch = snapshot.parent.parent / f"ref.{os.urandom(8).hex()}"
    with suppress(OSError):  # a cache may be read-only
        snapshot.mkdir(parents=True, exist_ok=True)
        if revision != commit:
            ref.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(commit)
            scratch.replace(ref)


def remember_absent(repo: str, commit: str, names: Iterable[str]) -> None:
    """Note, as the client does, that a commit lacks these files."""
    with suppress(OSError):
        for name in names:
            mark = _absence_mark(snapshot_folder(repo, commit), name)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_absent(snapshot: Path, name: str) -> bool:
    return _absence_mark(snapshot, name).exists()


def _absence_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def download(repo: str, revision: str | None, names: Iterable[str]) -> Path:
    """Fetch those of these files that the repository has. Return their folder."""
    from huggingface_hub import snapshot_download

    with _one_line_errors(repo, revision):
        patterns = [escape(name) for name in names]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))


def list_files(repo: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The revision's commit, and its files' sizes by name."""
    from huggingface_hub import model_info

    with _one_line_errors(repo, revision):
        info = model_info(repo, revision=revision, files_metadata=True, timeout=60)
        return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}


def read_range(repo: str, commit: str, name: str, start: int, size: int) -> bytes:
    """Some bytes of a file, without downloading the rest."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

    url = hf_hub_url(repo, name, revision=commit)
    wanted = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
    with (
        _one_line_errors(repo, commit),
        get_session().stream("GET", url, headers=build_hf_headers() | wanted, timeout=60) as reply,
    ):
        hf_raise_for_status(reply)
        unwanted = 0 if reply.status_code == 206 else start  # a mirror may send the whole file
        data = bytearray()
        for piece in reply.iter_bytes():
            data += piece[unwanted:]
            unwanted = max(unwanted - len(piece), 0)
            if len(data) >= size:
                break
        return bytes(data[:size])


@contextmanager
def _one_line_errors(repo: str, revision: str | None) -> Iterator[None]:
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
