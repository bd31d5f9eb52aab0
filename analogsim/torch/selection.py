"""Which of a model's parameters `include` and `exclude` leave for the chip."""

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from analogsim.errors import AnalogsimError
from analogsim.torch.layer import Layer

Pattern = str | type[nn.Module]
Patterns = Pattern | Iterable[Pattern]


class Selection:
    """A pattern is a name, with any wildcards, or a class. It covers all that lies under it."""

    def __init__(
        self, model: nn.Module, include: Patterns | None, exclude: Patterns | None
    ) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._names = [*self._modules, *dict(model.named_parameters(remove_duplicate=False))]
        self._included = {""} if include is None else self._matches("include", include)
        self._excluded = self._matches("exclude", () if exclude is None else exclude)
        self._aliases: dict[nn.Module, list[str]] = {}
        for name, module in self._modules.items():
            self._aliases.setdefault(module, []).append(name)
            if isinstance(earlier := module.forward, Layer) and include is None:
                self._excluded |= {dotted(name, a) for a, on in earlier.matrices.items() if not on}

    def wants(self, name: str) -> bool:
        """A module that has several names goes by all of them."""
        owner, _, attribute = name.rpartition(".")
        paths = [dotted(each, attribute).split(".") for each in self._aliases[self._modules[owner]]]
        lineage = {".".join(steps[:count]) for steps in paths for count in range(len(steps) + 1)}
        return bool(lineage & self._included) and not lineage & self._excluded

    def _matches(self, option: str, patterns: Patterns) -> set[str]:
        is_one = isinstance(patterns, str | nn.Module) or not isinstance(patterns, Iterable)
        found = set()
        for pattern in [patterns] if is_one else patterns:  # type: ignore[union-attr]
            if isinstance(pattern, type):  # a class may be named in case the model has it
                found |= {n for n, each in self._modules.items() if isinstance(each, pattern)}
            elif not isinstance(pattern, str):
                raise AnalogsimError(
                    f"{option} holds a {type(pattern).__name__}; use a layer's name, as in "
                    "model.named_modules(), or a class"
                )
            elif matched := {name for name in self._names if fnmatchcase(name, pattern)}:
                found |= matched
            else:
                layers = [name for name in self._modules if name]
                ending = [name for name in layers if name.endswith(f".{pattern}")]
                near = [f"*.{pattern}"] if ending else get_close_matches(pattern, layers)
                raise AnalogsimError(
                    f'{option} has "{pattern}", which matches nothing in the model; try '
                    f"{', '.join(near or layers[:5] or ['weight'])}"
                )
        return found


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
