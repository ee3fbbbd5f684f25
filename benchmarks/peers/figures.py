"""Every sample of a run, by what it measures and by contender."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median

from benchmarks.measure import Targets
from benchmarks.peers.ours import Gpuslice

_MOST_SAMPLES_SHOWN = 8


class Figures:
    def __init__(self) -> None:
        self._samples: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)

    def add(self, what: str, label: str, sample: float) -> None:
        self._samples[what].setdefault(label, []).append(sample)

    def names(self, prefix: str) -> list[str]:
        return [what for what in self._samples if what.startswith(prefix)]

    def show(self) -> None:
        for what, by_label in self._samples.items():
            print(what)
            for label, samples in by_label.items():
                shown = ", ".join(f"{it:.2f}" for it in samples)
                if len(samples) > _MOST_SAMPLES_SHOWN:
                    shown = f"{len(samples)} from {min(samples):.2f} to {max(samples):.2f}"
                print(
                    f"  {label:8} median {median(samples):.2f}, mean {fmean(samples):.2f} ({shown})"
                )

    def none(self, targets: Targets, what: str) -> None:
        if samples := self._samples[what].get(Gpuslice.label):
            targets.at_most(what, max(samples), 0)

    def ratios(
        self, what: str, average: Callable[[Sequence[float]], float] = median
    ) -> dict[str, float]:
        """Ours over each peer's. There are none unless both ran."""
        averages = {label: average(samples) for label, samples in self._samples[what].items()}
        ours = averages.pop(Gpuslice.label, None)
        return {} if ours is None else {label: ours / it for label, it in averages.items()}
