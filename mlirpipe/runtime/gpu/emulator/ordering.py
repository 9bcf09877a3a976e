"""Which accesses of a block's warps are ordered before which: a vector clock for each warp.

An agent is a warp, or an mbarrier, which stands for the bulk copies that complete on it. Each
agent counts epochs. A warp ends one whenever it signals, and whoever gets that signal has then
*seen* that epoch and all that the warp had seen.

The copy engine and `wgmma` reach shared memory through the async proxy, which sees an ordinary
write only after a `fence.proxy.async`. So a clock has a second row: what that proxy has seen.
"""

import numpy as np

GENERIC, ASYNC = 0, 1


class Ordering:
    """Arrays are indexed by block first, with one entry for all while the blocks are alike.

    A clock is indexed by `[proxy, agent]`, and `warps` is a mask indexed by `[block, warp]`.
    """

    def __init__(self, warps: int, mbarriers: int) -> None:
        self.epochs = np.ones((1, warps), np.int64)
        self.clocks = np.zeros((1, warps, 2, warps + mbarriers), np.int64)
        self._own = np.zeros(self.clocks.shape, bool)
        self._own[0, range(warps), :, range(warps)] = True

    def empty_clock(self) -> np.ndarray:
        return np.zeros_like(self.clocks[:1, 0])

    def release(self, warps: np.ndarray) -> np.ndarray:
        """For each block, the clock that these warps signal together."""
        return np.where(warps[..., None, None], self._end_epoch(warps, GENERIC), 0).max(axis=1)

    def acquire(self, warps: np.ndarray, clock: np.ndarray) -> None:
        self._advance(warps, clock[:, None])

    def synchronize_lanes(self, warps: np.ndarray) -> None:
        self._advance(warps, self._end_epoch(warps, GENERIC))

    def fence_proxy(self, warps: np.ndarray) -> None:
        fenced = self._end_epoch(warps, ASYNC)
        fenced[:, :, ASYNC] = fenced.max(axis=2)
        self._advance(warps, fenced)

    def _end_epoch(self, warps: np.ndarray, proxy: int) -> np.ndarray:
        """Each warp's clock, with the epoch that has just ended in the row `proxy`."""
        own = self._own & (np.arange(2) == proxy)[:, None]
        clocks = np.where(own, self.epochs[..., None, None], self.clocks)
        self.epochs = self.epochs + warps
        return clocks

    def _advance(self, warps: np.ndarray, clocks: np.ndarray) -> None:
        self.clocks = np.where(warps[..., None, None], np.maximum(self.clocks, clocks), self.clocks)
