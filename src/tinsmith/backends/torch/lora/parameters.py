"""Swaps a fully fine-tuned model's parameters into the base model's modules, and out again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from tinsmith.backends.torch.internals import parameter_dict


class _Binding(NamedTuple):
    """One place where a module holds a parameter."""

    module_parameters: dict[str, Any]
    attribute: str
    name: str


class ParameterSwapper:
    """Holds the base model's parameters, and binds others in their place.

    Tied parameters are one tensor in several places. They go by the first of their names.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.originals: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}
        self._bindings: list[_Binding] = []
        for path, module in modules.items():
            for attribute, parameter in module.named_parameters(recurse=False):
                name = self._names.setdefault(parameter, f"{path}.{attribute}")
                self.originals[name] = parameter
                self._bindings.append(_Binding(parameter_dict(module), attribute, name))
        self._current: Mapping[str, Tensor] = self.originals

    def name_of(self, parameter: Tensor) -> str:
        """Returns the name of one of the base model's parameters."""
        return self._names[parameter]

    def use(self, parameters: Mapping[str, Tensor]) -> None:
        """Makes the modules use `parameters`. An empty mapping brings back the base model's."""
        parameters = parameters or self.originals
        if parameters is not self._current:
            self._current = parameters
            for module_parameters, attribute, name in self._bindings:
                module_parameters[attribute] = parameters[name]
