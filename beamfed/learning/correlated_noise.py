"""The noise of DP-FTRL, which is correlated with the noise of earlier rounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.federated.placed import federated_map
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.learning.stacking import Aggregated, BuiltIn, Rest, Uploads
from beamfed.privacy.blt import Blt
from beamfed.privacy.noise import sealed, secret_normal, unsealed


@dataclass(frozen=True)
class CorrelatedNoise(BuiltIn):
    """Adds BLT noise (see `privacy/blt.py`) to the mean update.

    Its state is a few buffers of past noise. Anyone who read them could subtract the noise, so they
    are stored encrypted with the run's secret key.
    """

    blt: Blt

    def init(self, weights: Any) -> Any:
        buffers = len(self.blt.decays)
        return tuple(np.zeros((buffers, x.size), np.int64) for x in tree.leaves(weights))

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        assert uploads.noise_multiplier is not None and uploads.divisor is not None
        factor = uploads.noise_multiplier / uploads.divisor
        decays, scales = (
            np.array(x, np.float64)[:, None] for x in (self.blt.decays, self.blt.scales)
        )

        def noised(mean: Any, bound: Value, state: Any) -> Any:
            deviation, means, kept = ops.cast(bound, np.float64) * factor, [], []
            for i, x in enumerate(tree.leaves(mean)):
                buffers = unsealed(state[i], f"buffers/{i}")
                noise = secret_normal(buffers.shape[1:], f"update/{i}") - (scales * buffers).sum(0)
                kept.append(sealed(decays * buffers + noise, f"buffers/{i}"))
                means.append(ops.cast(x + deviation * ops.reshape(noise, x.shape), x.dtype))
            return tree.unflatten(mean, means), tuple(kept)

        mean, kept = federated_map(noised, (rest(uploads), uploads.bound, state))
        return Aggregated(mean, kept)
