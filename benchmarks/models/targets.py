"""What `patch` must reach, and how a row stands against it."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..targets import Check
from .workloads import MAIN, OPTIONAL, WORKLOADS

LONGEST_PATCH_S = LONGEST_RECORDING_S = 2
GRAPHS, FP8 = "fusewise+graphs", "fusewise+fp8"
# Their logits are a large part of the peak.
_LARGE_VOCABULARY = ("llama_train", "qwen3_train")
_OF_EAGER = {"generation": 0.55, "small": 0.95, "host": 0.95, "cpu": 1.0}
_OF_COMPILED_GENERATION = {"llama_decode": 0.5, "qwen3_decode": 0.75}
_OF_COMPILE_IN_FP8 = {"llama_train": 0.76, "llama8b_train": 0.65, "flux": 0.7}
_MOST_GLUE_MS = {"lora_1k": 3.5}
_MOSTLY_GLUE = ("llama_host", "qwen3_host")


def ratios(name: str) -> Iterator[tuple[str, str, str, float]]:
    """A contender, its figure, a peer, and the most that it may be as a share of the peer's."""
    kind = WORKLOADS[name].kind
    if name in _OF_COMPILED_GENERATION:
        yield GRAPHS, "ms", "compile-whole", _OF_COMPILED_GENERATION[name]
    if kind == "run":
        yield GRAPHS, "ms", "eager", 0.5
    elif kind in _OF_EAGER:
        yield "fusewise", "ms", "eager", 0.65 if name in _MOSTLY_GLUE else _OF_EAGER[kind]
        if kind == "small":
            yield (
                (GRAPHS, "ms", "eager", 0.45)
                if name == "sd_unet"
                else (GRAPHS, "ms", "compile-whole", 1.0)
            )
    elif name not in OPTIONAL:
        yield GRAPHS, "ms", "fusewise", 1.02
        yield "fusewise", "ms", "compile", 0.8 if name == "vae" else 0.98
        yield "fusewise", "gib", "compile", 0.75 if name in _LARGE_VOCABULARY else 1.0
        if kind == "causal training":
            yield "fusewise", "gib", "liger", 1.0
            yield "fusewise-logits", "ms", "compile", 1.0
            yield "fusewise-logits", "gib", "compile", 1.0
        yield "compile+fusewise", "ms", "compile", 1.02
        yield FP8, "ms", "fusewise", 1.02
        yield FP8, "gib", "fusewise", 1.0
        if name in _OF_COMPILE_IN_FP8:
            yield FP8, "ms", "compile", _OF_COMPILE_IN_FP8[name]


def ratio(
    measured: Mapping[str, Mapping[str, Any]], contender: str, peer: str, figure: str = "ms"
) -> float | None:
    """None unless both were measured."""
    ours, theirs = (measured.get(each, {}).get(figure) for each in (contender, peer))
    return ours / theirs if ours and theirs else None


def checks(name: str, measured: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, Check]]:
    """Those that the measurements allow, each with the contender that it is about."""
    for contender, figure, peer, bound in ratios(name):
        if share := ratio(measured, contender, peer, figure):
            what = f"x {peer}'s memory" if figure == "gib" else f"x {peer}"
            yield contender, Check(what, share, bound)
    graphs, plain = measured.get(GRAPHS, {}), measured.get("fusewise", {})
    if "recording_s" in graphs and WORKLOADS[name].kind == "small":
        yield GRAPHS, Check(" s to record", graphs["recording_s"], LONGEST_RECORDING_S)
    if "reserved_gib" in graphs and "reserved_gib" in plain and WORKLOADS[name].kind == "small":
        most = 1.15 * plain["reserved_gib"] + plain["gradients_gib"]
        yield GRAPHS, Check(" GiB reserved", graphs["reserved_gib"], round(most, 3))
    if "glue_ms" in plain and name in _MOST_GLUE_MS:
        yield "fusewise", Check(" ms of glue", plain["glue_ms"], _MOST_GLUE_MS[name])
    patches = {each: values["patch_s"] for each, values in measured.items() if "patch_s" in values}
    if patches:
        slowest = max(patches, key=patches.__getitem__)
        yield slowest, Check(" s to patch", patches[slowest], LONGEST_PATCH_S)


def overall(rows: Iterable[Mapping[str, Any]]) -> Check | None:
    """The geometric mean of the main rows, if all were measured."""
    measured = {row["label"]: row["contenders"] for row in rows}
    shares = [share for n in MAIN if (share := ratio(measured.get(n, {}), "fusewise", "compile"))]
    if len(shares) < len(MAIN):
        return None
    return Check("x compile", statistics.geometric_mean(shares), 0.9)
