"""Chooses which split of a database, or which sheet of a workbook, to read."""

from collections.abc import Sequence


def choose(splits: Sequence[str], given: str | None, is_test: bool) -> str | None:
    """Returns the split that `given` selects for training or test data, or None if none fits."""
    if given is None and len(splits) == 1:
        return splits[0]
    usual = "test" if is_test else "train"
    # For example, EMNIST has all_train, all_test, digits_only_train and digits_only_test.
    wanted = [usual] if given is None else [given, f"{given}_{usual}"]
    return next((split for split in wanted if split in splits), None)
