"""Upper limits on the built-in models and algorithms. docs/training.md lists them."""

from beamfed.errors import InputError, check_count

EPOCHS = 100_000
LOCAL_STEPS = 1_000_000_000
CLUSTERS = 50_000
LAYERS = 1_000
UNITS = 1_000_000
WEIGHTS = 2**28  # This is 1 GiB in float32, and a round holds several copies.
STEP_BYTES = 2 * 2**30  # The size of all tensors that a model computes from one batch.


def check_within(what: str, count: int, limit: int) -> None:
    check_count(what, count, 1)
    if count > limit:
        raise InputError(f"{what} is {count:,}, over the limit of {limit:,}. Give a lower number.")


def check_weights(count: int, what: str, advice: str) -> None:
    if count > WEIGHTS:
        raise InputError(
            f"On this data, {what} would have {count:,} weights, over the limit of {WEIGHTS:,}. "
            f"{advice}"
        )
