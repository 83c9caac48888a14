"""Adds the replicas' metrics up. What a replica has counted stays in the totals after it has gone."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_Series = tuple[str, str, tuple[tuple[str, str], ...]]  # its family, its own name and its labels
_NOT_SUMMED: dict[str, Callable[[list[float]], float]] = {
    "ringmill:kv_cache_usage_perc": fmean,
    "ringmill:model_loaded": max,
    "process_start_time_seconds": min,
}


class Tally(Collector):
    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str]] = {}  # each one's help and type
        self._totals: dict[_Series, float] = defaultdict(float)
        self._seen: dict[str, dict[_Series, float] | None] = {}  # by replica; None once it has left
        self._gauges: dict[str, tuple[float, dict[_Series, float]]] = {}  # by replica, with when they came

    def report(self, replica: str, families: list[Metric], last: bool = False) -> None:
        if (seen := self._seen.setdefault(replica, defaultdict(float))) is None:
            return
        self._families |= {family.name: (family.documentation, family.type) for family in families}
        for series, value in _values([family for family in families if family.type != "gauge"]):
            gain = max(value - seen[series], 0)  # two reports may overtake each other
            self._totals[series] += gain
            seen[series] += gain
        self._gauges[replica] = time.monotonic(), dict(_values([each for each in families if each.type == "gauge"]))
        if last:
            self._seen[replica] = None
            del self._gauges[replica]

    def drop_gauges_before(self, moment: float) -> None:
        """A replica that has not reported since then has died, or is draining."""
        self._gauges = {replica: each for replica, each in self._gauges.items() if each[0] >= moment}

    def collect(self) -> Iterator[Metric]:
        gathered = defaultdict(list)
        for _, own in self._gauges.values():
            for series, value in own.items():
                gathered[series].append(value)
        gauges = {series: _NOT_SUMMED.get(series[0], sum)(values) for series, values in gathered.items()}
        families = {name: Metric(name, *about) for name, about in self._families.items()}
        for (family, name, labels), value in (self._totals | gauges).items():
            families[family].add_sample(name, dict(labels), value)
        yield from families.values()
        yield GaugeMetricFamily("ringmill:replicas", "Replicas that take requests", len(self._gauges))


def _values(families: list[Metric]) -> Iterator[tuple[_Series, float]]:
    for family in families:
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                yield (family.name, sample.name, tuple(sample.labels.items())), sample.value
