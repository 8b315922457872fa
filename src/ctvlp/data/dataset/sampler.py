"""An order of studies in which small batches share findings."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler


class SharedFindingSampler(Sampler[int]):
    """Visits every row once an epoch, in runs of rows that have a finding in common.

    Losses that compare two patients with one finding then have something to compare, however rare it is. Each epoch a
    row joins the runs of one of its findings, the rarer the likelier.

    Args:
        findings: For each row, the findings that it has.
    """

    def __init__(self, findings: Sequence[Sequence[str]], run_length: int = 4, seed: int = 0) -> None:
        names = sorted({name for row in findings for name in row})
        self.has = np.array([[name in row for name in names] + [not row] for row in findings], dtype=bool)
        self.run_length, self.seed, self.epoch = run_length, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.has)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        # The first of several exponential clocks to ring is a draw in proportion to their rates.
        clocks = rng.exponential(size=self.has.shape) * self.has.sum(0)
        chosen = np.where(self.has, clocks, np.inf).argmin(1)
        runs = []
        for finding in np.unique(chosen):
            rows = rng.permutation(np.flatnonzero(chosen == finding)).tolist()
            runs += [rows[start : start + self.run_length] for start in range(0, len(rows), self.run_length)]
        return (row for index in rng.permutation(len(runs)) for row in runs[index])
