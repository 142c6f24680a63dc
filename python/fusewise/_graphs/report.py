"""What was recorded, how often it was replayed, and why other calls were not."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping

from .._names import in_any_layer
from . import gpu as gpus
from .region import Region


class GraphReport:
    """It follows the model, and tells of the calls so far by the names of modules."""

    def __init__(self, regions: Mapping[str, Region]) -> None:
        self._regions = weakref.WeakValueDictionary(regions)

    @property
    def off(self) -> str | None:
        """Why nothing will be recorded."""
        return gpus.Gpu.absence() or (None if self._regions else "no module of the model has them")

    @property
    def recorded(self) -> dict[str, list[tuple[str, int]]]:
        """For each recording, its inputs and the number of its replays."""
        found = defaultdict(list)
        for name, region in self._regions.items():
            for history in [*region.policy.histories.values()]:
                for recording in history.recordings:
                    found[name].append((recording.description, recording.replays))
            for decoder in [*region.decoders.values()]:
                if not isinstance(decoder, str):
                    found[name].append((decoder.description, decoder.replays))
        return dict(found)

    @property
    def replays(self) -> int:
        return sum(region.replays for region in self._regions.values())

    @property
    def not_replayed(self) -> dict[str, dict[str, int]]:
        """The number of calls for each reason."""
        return {n: dict(r.plain_calls) for n, r in self._regions.items() if r.plain_calls}

    def __repr__(self) -> str:
        if self.off:
            return f"Graphs are off, since {self.off}"
        replays, plain = Counter[str](), Counter[str]()
        for name, recordings in self.recorded.items():
            for description, count in recordings:
                replays[f"{_pattern(name)}: {description}"] += count
        for name, reasons in self.not_replayed.items():
            for reason, count in reasons.items():
                plain[f"{_pattern(name)}: {reason}"] += count
        return "\n".join(
            [f"Replayed {self.replays} calls", *_lines(replays), *_not_replayed(plain)]
        )


def _pattern(name: str) -> str:
    return in_any_layer(name) or "the model"


def _lines(counts: Counter[str]) -> list[str]:
    return [f"{count:5} x {text}" for text, count in counts.items()]


def _not_replayed(counts: Counter[str]) -> list[str]:
    return ["Not replayed", *_lines(counts)] if counts else []
