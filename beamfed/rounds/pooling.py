"""Pooled training: the rows of a whole population, presented as those of a single client."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beamfed.graph.scope import Scope
from beamfed.records.tensors import Array
from beamfed.rounds.cohorts import Block, Grouping, StoreCohort

CLIENT = "pooled"


@dataclass(frozen=True)
class PooledCohort(StoreCohort):
    """A cohort of one client, who has exactly the rows that the population would train on."""

    def groups(self, scope: Scope, grouping: Grouping) -> list[Array | range]:
        return [range(1)]

    def blocks(self, group: Array | range) -> Iterator[Block]:
        blocks = list(super().blocks(range(len(self.population))))
        leaves = [
            np.concatenate(
                [each.reshape(len(each) * each.shape[1], *each.shape[2:]) for each in column]
            )
            for column in zip(*(block.leaves for block in blocks), strict=True)
        ]
        examples, size = sum(b.examples for b in blocks), sum(b.bytes_read for b in blocks)
        yield Block([CLIENT], [leaf[None] for leaf in leaves], True, examples, size)
