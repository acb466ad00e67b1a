"""Our own forward pass over a library's layers, with nothing patched."""

from typing import TYPE_CHECKING, Any

from torch import nn


class Adopted(nn.Module):
    """Takes over the layers and weights of `stock` under the same names, so that the two share one file format."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        for name, weight in stock.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
