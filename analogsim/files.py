"""Writing results so that nothing is half-written and nothing earlier is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from analogsim.errors import AnalogsimError


def user_path(name: str, value: object) -> Path:
    """A path that the system can at least look for, with `~` expanded."""
    try:
        path = Path(value).expanduser()  # type: ignore[arg-type]
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # `exists` would hide a name that is too long, or a closed folder
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        reason = getattr(error, "strerror", error)
        raise AnalogsimError(f"{name} is {value!r:.80}, not a usable path: {reason}") from None
    return path


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AnalogsimError(
            f"cannot write {path}: {error.strerror}; choose another folder, or make room"
        ) from None


def make_folder(folder: Path) -> None:
    with explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)


def make_writable_folder(folder: Path) -> None:
    """Before long work, so that it does not end with nowhere to go."""
    make_folder(folder)
    if not os.access(folder, os.W_OK):
        raise AnalogsimError(f"cannot write in {folder}; choose another folder")


def write_whole(path: Path, content: bytes) -> None:
    """After a crash the file is the old one or the new one."""
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with explaining_failure(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def unused_paths(folder: Path, *names: str) -> list[Path]:
    """The names, or all of them numbered -2, -3 and so on if any of those exists."""
    paths = [folder / name for name in names]
    numbered = ([path.with_stem(f"{path.stem}-{n}") for path in paths] for n in count(2))
    return next(each for each in chain([paths], numbered) if not any(map(os.path.lexists, each)))
