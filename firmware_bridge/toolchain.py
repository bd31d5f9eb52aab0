"""Run compilers, and keep what they build."""

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from firmware_bridge.errors import BridgeError


def program(name: str, package: str) -> str:
    """The path of an outside program. `package` is what installs it on Debian."""
    if path := shutil.which(name):
        return path
    raise BridgeError(f"{name} is not installed; on Debian or Ubuntu, run: apt install {package}")


def run(command: Sequence[str], folder: Path, name: str | None = None) -> str:
    """Its output. A failure is raised with the end of that, and `name` or the program's own."""
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise BridgeError(f"{name or Path(command[0]).name} failed:\n{done.stdout[-2000:].strip()}")
    return done.stdout


def built(name: str, sources: Mapping[str, str], build: Callable[[Path], object]) -> Path:
    """A folder in the user's cache that holds `sources`, by relative path, and what `build` made.

    It is built once for each name and set of sources, so whatever else matters goes in those.
    """
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    folder = user_cache_path("analogsim") / f"{name}-{digest}"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            work = Path(scratch, name)
            for relative, text in sources.items():
                (work / relative).parent.mkdir(parents=True, exist_ok=True)
                (work / relative).write_text(text, "utf-8")
            build(work)
            with suppress(OSError):  # another process may have finished first
                work.rename(folder)
    except OSError as error:
        raise BridgeError(
            f"cannot build in {folder.parent}: {error}; make it writable, or set XDG_CACHE_HOME"
        ) from None
    return folder
