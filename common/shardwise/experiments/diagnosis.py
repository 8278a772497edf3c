"""Compares a backend's steps with those of one process, and names the likely cause of a difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, isclose

import numpy as np

from shardwise.experiments.recording import Recording, Step, Values


@dataclass(frozen=True)
class _Tolerances:
    loss: float
    """As a fraction of the largest loss so far."""
    weights: float
    """As a fraction of the way that a parameter has moved."""
    gradient: float
    """Below this fraction of the usual gradient, an element's is rounding noise."""


_TOLERANCES = {
    "float32": _Tolerances(1e-4, 1e-2, 1e-4),
    "fp16": _Tolerances(3e-3, 0.1, 3e-3),
    "bf16": _Tolerances(1e-2, 0.2, 2e-2),
}
_EPSILON = float(np.finfo(np.float32).eps)
_GROWTH_MARGIN = 3
_LOSS = ""  # among the parameters' names

# Optimizers also keep estimates of their own among their options.
_SET_BY_SCRIPTS = ("lr", "weight_decay", "momentum", "betas[0]", "betas[1]", "eps", "alpha", "dampening")

_COUPLING = "Compute it from accelerator.gather_with_grad(features), which has the whole batch's rows."
_COUNT = "Pass what it is a mean over: accelerator.backward(loss, count=n)."
_DRAWS = "Draw with torch's rand or randn, batch first, or in the data set; see docs/randomness.md."
_UPDATE = (
    "equal losses but different weights, so the gradient or the optimizer's update differs. Look at clipping (use "
    "accelerator.clip_grad_norm_), code that changes gradients or weights, gradient compression, a gather without "
    "gradients (use accelerator.gather_with_grad), and an optimizer that needs whole tensors."
)


@dataclass(frozen=True)
class Verdict:
    """The outcome of a comparison. The runs agree if there is no cause."""

    findings: list[str]
    causes: list[str]


def compare(reference: Recording, other: Recording, control: Recording | None = None) -> Verdict:
    """Compare a run with the reference.

    `control` is the reference with slightly nudged initial weights. A gap that it opens too is put down to rounding.
    """
    pairs, tolerances = _pairs(reference, other), _TOLERANCES[reference.steps[0].precision]
    gaps = list(_gaps(pairs, tolerances))
    repeats = control is None or _repeats(reference, control, tolerances)
    growth = list(_gaps(_pairs(reference, control), tolerances)) if control and repeats else []

    def excess(place: int, name: str, allow_growth: bool = True) -> float:
        grown = max((gap.get(name, 0) for gap in growth[: place + 1] if allow_growth), default=0)
        limit = max(tolerances.loss if name == _LOSS else tolerances.weights, _GROWTH_MARGIN * grown)
        return gaps[place][name] / limit

    def first(of_loss: bool, allow_growth: bool = True) -> int | None:
        places = (
            p
            for p, gap in enumerate(gaps)
            for name in gap
            if (name == _LOSS) == of_loss and excess(p, name, allow_growth) > 1
        )
        return next(places, None)

    findings, losses_part, weights_part = [], first(of_loss=True), first(of_loss=False)
    beyond = [place for kind in (True, False) if (place := first(kind, allow_growth=False)) is not None]
    moved_apart = pairs and _different_start(*pairs[0], tolerances)
    only_grew = bool(beyond) and losses_part is None and weights_part is None
    close, until = (gaps[: min(beyond)], " until rounding grows") if only_grew else (gaps, "")
    if losses_part is not None:
        ours, theirs = pairs[losses_part]
        findings.append(f"Losses part at step {ours.number}: {theirs.loss:.6g}, and {ours.loss:.6g} on one process.")
    elif pairs:
        findings.append(f"Losses agree, within {max((gap[_LOSS] for gap in close), default=0):.1e}{until}.")
    if moved_apart:
        findings.append(f"Weights differ before step 1, first in {moved_apart}.")
    elif weights_part is not None:
        name = max(gaps[weights_part].keys() - {_LOSS}, key=lambda name: (excess(weights_part, name), name))
        gap = f"{gaps[weights_part][name]:.0%} of its movement" if gaps[weights_part][name] < 100 else "far"
        findings.append(f"Weights part at step {pairs[weights_part][0].number}: {name} is off by {gap}.")
    elif pairs:
        largest = max((size for gap in close for name, size in gap.items() if name != _LOSS), default=0)
        findings.append(f"Weights agree, within {largest:.1e} of their movement{until}.")

    parted = min((place for place in (losses_part, weights_part) if place is not None), default=None)
    causes = [] if parted is None else _different_inputs(pairs[: parted + 1])
    if moved_apart:
        causes.insert(0, "different initial weights. Does a seed or the model depend on the ranks, or on a file?")
    # A step's loss comes before its update, so only an earlier step's options can explain it.
    if not causes and parted == losses_part is not None and not _different_options(pairs[:parted], other.ranks):
        causes = _explain_loss(*pairs[losses_part], other.ranks)
    causes += _different_options(pairs if parted is None else pairs[: parted + 1], other.ranks)
    if not causes and parted is not None:
        causes = [_UPDATE]
    if causes and not repeats:
        causes = [
            "the script does not repeat itself: two runs on one process differ too. It may seed from the clock, or "
            "read what an earlier run wrote, such as a checkpoint."
        ]
    if len(other.steps) != len(reference.steps):
        causes.append(
            f"a different number of optimizer steps: {len(other.steps)}, and {len(reference.steps)} on one process. "
            "Do not scale steps, epochs or the batch size by num_processes."
        )
    if causes and (precision := reference.steps[0].precision) != "float32":
        findings.append(f"The script computes in {precision}. To rule mixed precision out, check it in float32.")
    if only_grew and not causes:
        findings.append(
            f"From step {pairs[min(beyond)][0].number} on, rounding errors have grown, which is no fault: one process "
            "departs from itself about as far when its initial weights are nudged. A smaller fault would be hidden."
        )
    return Verdict(findings, causes)


def _pairs(reference: Recording, other: Recording) -> list[tuple[Step, Step]]:
    return list(zip(reference.steps, other.steps, strict=False))


def _repeats(reference: Recording, control: Recording, tolerances: _Tolerances) -> bool:
    """Return whether two runs on one process start alike and read the same data."""
    pairs = _pairs(reference, control)
    return not (
        _different_start(*pairs[0], tolerances)
        or next(_gaps(pairs, tolerances))[_LOSS] > 10 * tolerances.loss
        or _different_inputs(pairs)
    )


# Measuring


def _gaps(pairs: list[tuple[Step, Step]], tolerances: _Tolerances) -> Iterator[dict[str, float]]:
    """Yield, for each step, how far apart the losses are, and each parameter's movements."""
    starts: tuple[Values, Values] = ({}, {})
    latest: Values = {}
    travelled: Values = {}
    strongest: Values = {}  # each element's largest gradient so far, relative to the usual one
    largest_loss = 0.01  # a smaller loss may be what is left of larger terms
    for count, (ours, theirs) in enumerate(pairs, start=1):
        largest_loss = max(largest_loss, abs(ours.loss))
        gaps = {_LOSS: abs(ours.loss - theirs.loss) / largest_loss}
        for name, values in ours.initial.items():
            starts[0][name], starts[1][name] = values, theirs.initial.get(name, np.empty(0))
            latest[name], travelled[name] = values, np.zeros_like(values)
            if name in strongest and strongest[name].shape != values.shape:
                del strongest[name]
        sizes = [
            size for values in ours.gradients.values() if 0 < (size := np.abs(values).sum() / max(1, values.size)) < inf
        ]
        for name, values in ours.gradients.items():
            strongest[name] = np.fmax(strongest.get(name, 0), np.abs(values) / np.quantile(sizes or [1], 0.75))
        for name, values in ours.weights.items():
            if name not in latest:
                continue
            travelled[name], latest[name] = travelled[name] + np.abs(values - latest[name]), values
            if not values.shape == starts[1][name].shape == theirs.weights.get(name, np.empty(0)).shape:
                gaps[name] = inf
                continue
            # Adam makes whole steps of a gradient that is only noise, as that of a bias before a norm is.
            counted = np.isfinite(values) & (strongest.get(name, inf) > tolerances.gradient)
            apart = np.abs((values - starts[0][name]) - (theirs.weights[name] - starts[1][name]))[counted].sum()
            rounding = 4 * count * _EPSILON * np.abs(values[counted]).sum()
            moved = float(travelled[name][counted].sum() + rounding / tolerances.weights)
            gaps[name] = float(apart) / moved if moved else inf if apart else 0.0
        yield {name: gap if gap == gap else inf for name, gap in gaps.items()}


def _different_start(ours: Step, theirs: Step, tolerances: _Tolerances) -> str | None:
    """Return the name of a parameter whose initial values differ, if there is one."""
    for name, values in ours.initial.items():
        others = theirs.initial.get(name)
        if others is None or others.shape != values.shape:
            return name
        if not np.allclose(others, values, rtol=tolerances.loss, atol=1e-7, equal_nan=True):
            return name
    return None


# Explaining


def _different_inputs(pairs: list[tuple[Step, Step]]) -> list[str]:
    """Describe the first batch that differs, and a precision that does."""
    found = [cause for pair in pairs if (cause := _different_batch(*pair))][:1]
    ours, theirs = pairs[-1]
    if ours.precision != theirs.precision:
        found.append(
            f"mixed precision: this run computes in {theirs.precision}, and one process in {ours.precision}. "
            "Check without it in the launcher's file, or set it in the script, for both."
        )
    return found


def _different_options(pairs: list[tuple[Step, Step]], ranks: int) -> list[str]:
    """Describe the first optimizer option that differs. That is a fault even before it shows in the weights."""
    return [cause for pair in pairs if (cause := _different_option(*pair, ranks))][:1]


def _different_option(ours: Step, theirs: Step, ranks: int) -> str | None:
    for key in _SET_BY_SCRIPTS:
        expected, values = ours.options.get(key, set()), theirs.options.get(key, set())
        # A backend may drop a group that has nothing to train.
        odd = [value for value in values if not any(isclose(value, known, rel_tol=1e-3) for known in expected)]
        if odd and expected:
            scales = any(_is_power_of_ranks(value, known, ranks) for value in odd for known in expected)
            hint = "The script scales it by num_processes." if scales else "Does it or its schedule use num_processes?"
            return (
                f"a different {'learning rate' if key == 'lr' else key} at step {ours.number}: {_listed(values)}, and "
                f"{_listed(expected)} on one process. {hint} The loader's batch is the global batch, "
                "and a scheduler steps once a step, so neither needs scaling."
            )
    return None


def _listed(values: set[float]) -> str:
    return " / ".join(f"{value:.6g}" for value in sorted(values)[:4])


def _is_power_of_ranks(value: float, reference: float, ranks: int, powers: tuple[float, ...] = (1, -1, 0.5)) -> bool:
    return ranks > 1 and any(isclose(value, reference * ranks**power, rel_tol=2e-3) for power in powers)


def _different_batch(ours: Step, theirs: Step) -> str | None:
    start, expected, found = f"different batches at step {ours.number}:", ours.batches, theirs.batches
    if not found:
        return None
    if expected["samples"] != found["samples"]:
        return (
            f"{start} {found['samples']} samples, and {expected['samples']} on one process. A loader's batch_size is "
            "the global batch, so scale neither it nor the accumulation by num_processes."
        )
    if expected["order"] != found["order"]:
        return (
            f"{start} other samples. Does a sampler or a seed depend on the ranks? prepare divides each batch itself."
        )
    for key, total in expected.items():
        has_same_shape = key[0] == "values" and expected["rows", *key[1:]] == found["rows", *key[1:]]
        if has_same_shape and not isclose(total, found[key], rel_tol=1e-6):
            return (
                f"{start} the same indices, but other values. Are the data drawn, split or cut by rank, or does "
                "the collate function mix samples?"
            )
    return None


def _explain_loss(ours: Step, theirs: Step, ranks: int) -> list[str]:
    """Explain a loss that differs although the weights and the batch are equal."""
    whole, part = ours.clues, theirs.clues
    if _is_power_of_ranks(theirs.loss, ours.loss, ranks, powers=(1, -1, 2)):
        return [
            f"the loss is {theirs.loss / ours.loss:.3g} times that of one process, so the script scales it by "
            'num_processes, which backward does itself. If it is a sum over the samples, pass reduction="sum".'
        ]
    for views in (1, 2):  # a matrix of samples by samples shrinks along both axes
        large, small = views * whole.rows, views * part.rows
        if whole.squares[large] > part.squares[large] and part.squares[small] > whole.squares[small]:
            return [
                f"a loss that couples samples, such as an in-batch contrastive loss: it builds a {large} x {large} "
                f"matrix on one process, and {small} x {small} on a rank. {_COUPLING}"
            ]
    causes = []
    if part.local_batchnorm:
        causes.append("BatchNorm over a part of the batch. Leave micro_batch_size and sync_batchnorm=False out.")
    if libraries := sorted(whole.draws - {"torch"}):
        causes.append(f"random draws from {' and '.join(libraries)}, which each rank repeats. {_DRAWS}")
    if whole.divides_by_count:
        causes.append(f"a mean over a count that differs between ranks, such as that of a mask. {_COUNT}")
    if not whole.rows:
        causes.append("data from no prepared loader, which the script divides or draws itself. Prepare the loader.")
    if causes:
        return causes
    draws = f" Or it is a random draw other than dropout, since the step draws from torch. {_DRAWS}"
    return [
        "the loss differs although weights and batches are equal, so it is no plain mean over the samples. If it "
        f"couples samples, as batch statistics do: {_COUPLING} If it is a mean over something else: {_COUNT}"
        + (draws if whole.draws else "")
    ]
