"""Builds a private run's stack of aggregators, and refuses one that would void its guarantee."""

from collections.abc import Sequence

from beamfed.errors import InputError
from beamfed.learning.aggregators import (
    AdaptiveClip,
    Clip,
    GaussianNoise,
    Quantize,
    SecureSum,
    TopK,
    clip,
)
from beamfed.learning.algorithm import Noising
from beamfed.learning.correlated_noise import CorrelatedNoise
from beamfed.learning.stacking import Aggregator, AtClients, Tap

DEFAULT_CLIP = 1.0


def private_stack(parts: Sequence[Aggregator], noising: Noising) -> tuple[Aggregator, ...]:
    """Returns the stack with a clip and noise added, or raises an InputError if it is unsafe.

    The order is: parts that change one client's update, one clip, the noise, and optionally a
    secure sum. Any other part could lengthen a clipped update, or send the server something without
    noise.
    """
    before, norm = list(parts), noising.clip
    after = [before.pop()] if before and type(before[-1]) is SecureSum else []
    if before and type(before[-1]) in (Clip, AdaptiveClip):
        if norm is not None:
            raise InputError("The aggregators already have a clip. Leave it out of bf.Privacy.")
        clipping = before.pop()
    else:
        clipping = clip(DEFAULT_CLIP if norm is None else norm)
    for part in before:
        if type(part) not in (AtClients, Quantize, Tap, TopK):
            raise InputError(
                f"Epsilon would not hold with {part!r} at its place among the aggregators. A "
                "private run allows, in this order: top_k, quantize or functions of one update; "
                "one clip; secure_sum."
            )
    if noising.blt is None:
        return (*before, clipping, GaussianNoise(), *after)
    if type(clipping) is AdaptiveClip:
        raise InputError(
            "`mechanism='blt'` needs the same clip in every round. Give `clip`, and leave out "
            "`adaptive_clip`."
        )
    return (*before, clipping, CorrelatedNoise(noising.blt), *after)


def describe_clip(parts: Sequence[Aggregator]) -> str:
    """Returns the stack's clip in words, for the privacy statement."""
    clipping = next(part for part in parts if isinstance(part, Clip | AdaptiveClip))
    if isinstance(clipping, Clip):
        return f"a norm of {clipping.norm:g}"
    return f"a norm that starts at {clipping.start:g} and adapts by a noised count"
