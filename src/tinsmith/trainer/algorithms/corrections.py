"""Weights and masks for tokens that were sampled from another distribution than the trainer's."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from tinsmith.core.settings import Settings
from tinsmith.core.training import Array

# Each of these has a key that ends in `_low` and one that ends in `_high`, which bound a ratio.
_BOUNDS = ("geo_mask", "product_mask", "outlier_token_is_threshold", "token_mask_is_threshold")


class CorrectionSettings(Settings):
    """The `[algorithm.off_policy_correction]` table.

    In the keys, `tis` is truncated importance sampling, and `is` is importance sampling. A token's
    ratio is the trainer's probability of it over the sampler's. Each `log_ratio` argument has the
    logarithms for one whole trajectory, with shape [sampled tokens].
    """

    tis_ratio_type: Literal["token", "sequence"] | None = None
    """Weights each token by its ratio, or a trajectory by the product of its unmasked tokens'
    ratios.
    """
    token_tis_ratio_clip_high: PositiveFloat = 2.0
    """The cap on a token's weight."""
    sequence_tis_ratio_clip_high: PositiveFloat = 5.0
    """The cap on a trajectory's weight."""
    sequence_mask_metric: Literal["geometric", "product"] | None = None
    """Masks a trajectory by the geometric mean of its unmasked tokens' ratios, or by their product.
    """
    geo_mask_low: NonNegativeFloat = 0.99
    """The lowest geometric mean that is trained on."""
    geo_mask_high: PositiveFloat = 1.01
    """The highest geometric mean that is trained on."""
    product_mask_low: NonNegativeFloat = 0.5
    """The lowest product that is trained on."""
    product_mask_high: PositiveFloat = 2.0
    """The highest product that is trained on."""
    outlier_token_is_threshold_low: NonNegativeFloat | None = None
    """Masks a trajectory that has any ratio below this."""
    outlier_token_is_threshold_high: PositiveFloat | None = None
    """Masks a trajectory that has any ratio above this."""
    token_mask_is_threshold_low: NonNegativeFloat | None = None
    """Masks each token whose ratio is below this."""
    token_mask_is_threshold_high: PositiveFloat | None = None
    """Masks each token whose ratio is above this."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for kind in ("token", "sequence"):
            if self.tis_ratio_type != kind:
                keys = [f"{kind}_tis_ratio_clip_high"]
                self.reject_ineffective(keys, f'tis_ratio_type is "{kind}"')
        for metric, bounds in (("geometric", "geo_mask"), ("product", "product_mask")):
            if self.sequence_mask_metric != metric:
                keys = [f"{bounds}_low", f"{bounds}_high"]
                self.reject_ineffective(keys, f'sequence_mask_metric is "{metric}"')
        for bounds in _BOUNDS:
            if not self._is_within(bounds, np.zeros(1)).all():
                raise ValueError(
                    f"{bounds}_low and {bounds}_high are bounds on a ratio, "
                    "and must have 1 between them"
                )
        return self

    @property
    def is_on(self) -> bool:
        """Whether any weight or mask is asked for."""
        return self != CorrectionSettings()

    def weights(self, log_ratio: Array) -> Array:
        """Returns each token's truncated importance weight.

        A sequence's ratio leaves out the masked tokens.
        """
        if self.tis_ratio_type == "token":
            log_weights = np.minimum(log_ratio, math.log(self.token_tis_ratio_clip_high))
        elif self.tis_ratio_type == "sequence":
            log_product = log_ratio[self._token_mask(log_ratio)].sum()
            log_weight = min(log_product, math.log(self.sequence_tis_ratio_clip_high))
            log_weights = np.full(len(log_ratio), log_weight)
        else:
            log_weights = np.zeros(len(log_ratio))
        weights: Array = np.exp(log_weights)
        return weights

    def mask(self, log_ratio: Array) -> Array:
        """Returns whether each token is trained on.

        The sequence mask sees only the tokens that the token masks leave.
        """
        token_mask = self._token_mask(log_ratio)
        if self.sequence_mask_metric is None or not token_mask.any():
            return token_mask
        unmasked = log_ratio[token_mask]
        if self.sequence_mask_metric == "geometric":
            return token_mask & self._is_within("geo_mask", unmasked.mean(keepdims=True))
        return token_mask & self._is_within("product_mask", unmasked.sum(keepdims=True))

    def _token_mask(self, log_ratio: Array) -> Array:
        """Returns which tokens have a ratio within the bounds. One outlier masks every token."""
        has_no_outlier = self._is_within("outlier_token_is_threshold", log_ratio).all()
        return self._is_within("token_mask_is_threshold", log_ratio) & has_no_outlier

    def _is_within(self, bounds: str, log_ratio: Array) -> Array:
        """Returns whether each ratio lies within one of the `_BOUNDS`. An unset bound is open."""
        low = getattr(self, f"{bounds}_low")
        high = getattr(self, f"{bounds}_high")
        log_low = math.log(low) if low else -math.inf
        log_high = math.log(high) if high else math.inf
        return (log_ratio >= log_low) & (log_ratio <= log_high)
