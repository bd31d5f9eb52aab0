"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from numba import njit
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numpy.typing import NDArray

Values = NDArray[Any]
"""An array inside a kernel."""
Scalar = Any
"""A machine number or a record inside a kernel, where numba rather than mypy knows its type."""

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

# Without reference counts, slicing a row costs nothing. Such functions cannot allocate or return
# arrays. Options left unsaid would be inherited from whichever caller is compiled first.
_INNER = {
    "error_model": "numpy",
    "_nrt": False,
    "fastmath": False,
    "forceinline": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    # numba's cache watches only the function's own file, so the name carries all the others.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # nowhere to write: compile in each process instead
        compiled.enable_caching()
    return cast(Function, compiled)


def lean_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, for one that allocates nothing, and so need not count the rows it slices."""
    return kernel(function, _nrt=False)


def _inner[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    return cast(Function, njit(**_INNER | options)(function))


def loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    return _inner(function)


def viewing_loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `loop`, for one that makes arrays over raw memory, which needs reference counts."""
    return _inner(function, _nrt=True)


def scalar[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function of numbers into each loop that calls it, so that the loop vectorises."""
    return _inner(function, forceinline=True)


def reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `scalar`, for a sum whose order the compiler may choose, once, so as to vectorise it."""
    return _inner(function, fastmath={"reassoc"}, forceinline=True)


class _CompactLower(Lower):  # type: ignore[misc]
    def pre_lower(self) -> None:
        super().pre_lower()
        self.builder.function.attributes.add("optsize")


@register_pass(mutates_CFG=True, analysis_only=False)
class _CompactLowering(NativeLowering):  # type: ignore[misc]
    _name = "analogsim_compact_lowering"
    lowering_class = _CompactLower


class _CompactCompiler(CompilerBase):  # type: ignore[misc]
    """Keeps LLVM from unrolling loops, which slows those of three or four turns."""

    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_CompactLowering if step is NativeLowering else step, name)
            for step, name in manager.passes
        ]
        manager.finalize()
        return [manager]


def lane_loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `loop`, for one that works on lanes, and so is vectorised already."""
    return _inner(function, pipeline_class=_CompactCompiler)


def lane_part[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `lane_loop`, and compiled into each caller."""
    return _inner(function, pipeline_class=_CompactCompiler, forceinline=True)
