"""Puts a fully fine-tuned tenant's parameters in the place of the base model's, for the length of a pass."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class ParameterSwapper:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.originals: dict[str, Tensor] = {}
        self._first_names: dict[
            Tensor, str
        ] = {}  # tied parameters are one tensor with several names
        self._places: list[tuple[dict[str, Any], str, str]] = []
        for path, module in modules.items():
            for attribute, parameter in module.named_parameters(recurse=False):
                name = self._first_names.setdefault(parameter, f"{path}.{attribute}")
                self.originals[name] = parameter
                self._places.append((module._parameters, attribute, name))
        self._current: Mapping[str, Tensor] = self.originals

    def name_of(self, parameter: Tensor) -> str:
        return self._first_names[parameter]

    def use(self, parameters: Mapping[str, Tensor]) -> None:
        """An empty mapping brings the base model's back."""
        parameters = parameters or self.originals
        if parameters is not self._current:
            self._current = parameters
            for holder, attribute, name in self._places:
                holder[attribute] = parameters[name]
