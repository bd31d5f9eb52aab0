"""What takes the place of a converted module's `forward`."""

from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any
from weakref import ref

import torch
from torch import nn

from analogsim.errors import AnalogsimError
from analogsim.torch import kinds
from analogsim.torch.matrix import Matrix
from analogsim.torch.routing import routed, running
from analogsim.torch.stay import Stay


class Layer:
    """It runs the module's own code, with products sent to the chip. The class stays as it was.

    Modules above those with matrices have one too, since they may use a child's weights directly.
    """

    def __init__(
        self,
        module: nn.Module,
        stay: Stay,
        matrices: dict[str, Matrix | None],
        function: Callable[..., Any],
    ) -> None:
        """`matrices` are by attribute, with None for a parameter that was chosen to be digital."""
        self._module, self.stay, self.matrices = ref(module), stay, matrices
        self.function = function
        stay.layers[self] = None
        for attribute, matrix in matrices.items():
            if matrix is not None:
                matrix.owners[self] = attribute

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self.module, self.stay, self.matrices, self.function)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (router := running()) is not None and not self.stay.is_rehearsing:
            return router.run(self, arguments, options)
        if torch.compiler.is_exporting():
            raise AnalogsimError(
                "a converted model cannot be exported, as the chip would be left out; load its "
                "state_dict into the original, and export that"
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(routed)(self, arguments, options)
        if torch._C._are_functorch_transforms_active():
            raise AnalogsimError("torch.func's transforms cannot reach a chip; use torch.autograd")
        return routed(self, arguments, options)

    @property
    def __wrapped__(self) -> MethodType:
        """Trainers choose what to pass from the signature, which `inspect` finds here."""
        return MethodType(self.function, self.module)

    @property
    def __code__(self) -> CodeType:
        return self.function.__code__

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise AnalogsimError("this is the forward of a model that was dropped; keep the model")
        return module

    def rehearse(self, matrix: Matrix) -> None:
        """Write computed weights. Only the layer's own code knows them, so it is run on nothing."""
        module = self.module
        modes = {each: each.training for each in module.modules()}
        blanks = kinds.blank_inputs(module, next(module.parameters()), matrix.shape[1])
        try:
            with torch.no_grad(), self.stay.rehearsing():
                for hook in module.eval()._forward_pre_hooks.values():
                    if isinstance(hook, kinds.WEIGHT_HOOKS):  # the user's would see the blanks
                        hook(module, blanks)
                self(*blanks)
        except TypeError as error:
            raise AnalogsimError(
                f"{matrix.name} is worked out by a layer that needs more than an input, so it "
                f'cannot be written before a wait; keep it digital with exclude=["{matrix.name}"]'
            ) from error
        finally:
            for each, training in modes.items():
                each.training = training
