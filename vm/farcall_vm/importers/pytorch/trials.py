"""Values that an export has not seen, near enough to its example for the module to accept them."""

from typing import Any

import torch


def fresh(example: Any, random: Any) -> Any:
    """Other values within the example's range, so that indices and probabilities stay valid."""
    if not isinstance(example, torch.Tensor) or not example.numel() or example.is_complex():
        return example
    values = example.detach().cpu()
    if values.is_floating_point():
        values = values.double()
        low, high = values.nan_to_num(0, 0, 0).aminmax()
        if low == high:
            low, high = (low / 2, low) if low else (-1, 1)
        elif ((values == low) | (values == high) | values.isinf()).all() and low * high == 0:
            return example  # a mask
        drawn = low + (high - low) * torch.rand(values.shape, generator=random, dtype=values.dtype)
        values = torch.where(values.isfinite(), drawn, values)
    elif not values.any():
        values = torch.randint(2, values.shape, generator=random) * (values.dtype != torch.bool)
    elif values.ndim and len(values.unique()) > 2 and not values.equal(values.sort().values):
        # Not masks, positions or offsets, whose order has a meaning.
        values = values[..., torch.randperm(values.shape[-1], generator=random)]
    return values.to(example)
