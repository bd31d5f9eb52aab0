"""Read a bench file, and say what is wrong with it."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from firmware_bridge.bench.schema import Settings
from firmware_bridge.errors import BridgeError

MAX_FILE_BYTES = 100_000


def load_settings(path: str) -> Settings:
    try:
        file = Path(path).expanduser()
        if not file.is_file():
            raise BridgeError(f'there is no bench file "{path}"; write bench:my_bench.toml')
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BridgeError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a bench")
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BridgeError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BridgeError(f"{path} is not valid TOML: {error}") from None
    except (OSError, RuntimeError) as error:
        raise BridgeError(f"cannot read {path}: {error}") from None
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the more useful message.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise BridgeError(f"{path}: {_explain(first)}") from None


def _explain(error: ErrorDetails) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    names = [part for part in error["loc"] if isinstance(part, str)]
    key, fields = ".".join(names), _keys_of(names[0]) if names[1:] else Settings.model_fields
    if error["type"] == "extra_forbidden":
        close = get_close_matches(names[-1].lower(), fields, n=1)
        suggestion = f" (did you mean {close[0]}?)" if close else ""
        return f"{key:.60} is not a key{suggestion}; use {', '.join(fields)}"
    allowed = fields[names[-1]].description or f"a table, [{key}], with {', '.join(_keys_of(key))}"
    if error["type"] == "missing":
        return f"{key} is missing; use {allowed}"
    verb = "is" if isinstance(error["loc"][-1], str) else "has"
    return f"{key} {verb} {error['input']!r:.60}; use {allowed}"


def _keys_of(section: str) -> dict[str, FieldInfo]:
    annotation = Settings.model_fields[section].annotation
    kind: Any = next(iter(get_args(annotation)), annotation)  # an optional one is a union
    return dict(kind.model_fields)
