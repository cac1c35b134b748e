"""The distribution of healthy score peaks, which converts a false alarm budget to a threshold."""

import math

import msgspec


class PeakDistribution(msgspec.Struct, frozen=True):
    """An exponential tail over the highest block maxima of held-out raw scores.

    Attributes:
        peaks: The highest block maxima, in descending order.
        scale: The scale of the exponential tail: a peak that is e times rarer is higher by this much.
        months: The duration of the readings that `peaks` come from.
        median: The median raw score.
        min_threshold: The lower bound of the threshold, for any budget.
    """

    peaks: tuple[float, ...] = msgspec.field(name="peaks")
    scale: float = msgspec.field(name="slope")
    months: float = msgspec.field(name="months")
    median: float = msgspec.field(name="usual")
    min_threshold: float = msgspec.field(name="least")

    def get_threshold(self, budget: float) -> float:
        """Return the raw score exceeded `budget` times a month: the greater of the fitted and empirical quantiles."""
        allowed_peak_count = budget * self.months
        fitted = self.peaks[-1] + self.scale * (math.log(len(self.peaks) / self.months) - math.log(budget))
        empirical = self.peaks[int(allowed_peak_count)] if allowed_peak_count < len(self.peaks) else 0.0
        return max(fitted, empirical, self.min_threshold)
