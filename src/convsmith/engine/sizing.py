"""Scale a network to what the time and the limits allow."""

from collections.abc import Callable
from dataclasses import replace

from convsmith.core.architecture import Architecture, round_width
from convsmith.core.backbones import BACKBONES, LARGER
from convsmith.core.layers import Conv
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext
from convsmith.spaces.networks import Candidate, side_of
from convsmith.spaces.pretrained import backbone_layers

Check = Callable[[Architecture], bool]


def widest(found: Architecture, factor: float, quick: Check, small: Check, valid: Check = bool) -> Architecture:
    """Widened by the factor, or as far as the limits allow.

    Time is spent evenly over the stages, so all give way to a latency limit. Parameters sit in the widest
    layers, and do more good in the narrow early ones, so the widest give way to a size limit.
    """
    while valid(wide := found.widened(factor)) and not quick(wide) and factor > 0.1:
        factor *= 0.97
    widths = {layer.filters: layer.filters for layer in wide if isinstance(layer, Conv)}
    while True:
        capped = wide.edited(lambda x: replace(x, filters=widths[x.filters]) if isinstance(x, Conv) else x)
        if not valid(capped):
            return found
        if small(capped):
            return capped
        if max(widths.values(), default=0) <= 8:
            return found
        first = max(sorted(widths), key=widths.__getitem__)
        widths[first] = round_width(widths[first] - (16 if widths[first] > 32 else 8))


def ladder(context: PlanningContext, found: Candidate, least_side: int = 0, sibling: bool = True) -> list[Candidate]:
    """A frozen backbone at each resolution, then its larger sibling: from the cheapest to the best."""
    layer, shape = found.architecture.backbone, context.data.problem.shape
    assert layer
    backbone = BACKBONES[layer.name]
    sides = [side for side in backbone.sides if least_side <= side <= max(168, 2 * side_of(shape), backbone.sides[0])]
    rungs = [(layer.name, side) for side in sides]
    if sibling and (larger := LARGER.get(layer.name, "")) in context.backbones:
        rungs += [(larger, side) for side in sides if side >= 140]
    head = found.architecture.layers[-1]
    return [
        found._replace(architecture=Architecture((*backbone_layers(shape, name, layer.depth, side), head)))
        for name, side in rungs
    ]


def shrunk(context: PlanningContext, found: Candidate) -> Candidate:
    """A pretrained network within the limits: at a lower resolution, then cut shorter. Failing that, its smallest."""
    layer, shape, layers = found.architecture.backbone, context.data.problem.shape, found.architecture.layers
    assert layer
    if context.within_limits(found.architecture) or context.config.architecture:
        return found
    backbone, head, macs = BACKBONES[layer.name], layers[layers.index(layer) + 1 :], found.architecture.cost(shape).macs
    smaller = [
        architecture
        for depth in sorted(backbone.cuts, reverse=True)
        for side in reversed(backbone.sides)
        if depth <= layer.depth
        and (architecture := Architecture((*backbone_layers(shape, layer.name, depth, side), *head))).takes(shape)
        and architecture.cost(shape).macs < macs
    ] or [found.architecture]
    return found._replace(architecture=next(filter(context.within_limits, smaller), smaller[-1]))


def largest_probe(
    context: PlanningContext,
    rungs: list[Candidate],
    seconds: float,
    fidelity: Fidelity,
    enough: int,
    overhead: Callable[[Trial], float] = lambda _: 0.0,
) -> Trial:
    """The last of the rungs that has time for enough images, or else the first."""
    images, chosen = len(context.data.rows), None
    for candidate in rungs:
        probe = context.trial("finish", candidate, fidelity)
        loading = context.costs.machine.python_slowness * (0.5 + probe.params * 1e-8)
        left, speed = seconds - overhead(probe), context.images_per_second(candidate, fidelity.threads)
        if chosen is None or (left - loading) * speed >= min(enough, images):
            taken = max(min(left, loading + 1.25 * images / speed), seconds / 20)
            val_images = max(context.data.problem.classes * 3, 300, round(taken * speed / 6))
            chosen = replace(probe, fidelity=replace(fidelity, seconds=taken, val_images=val_images))
    assert chosen
    return chosen
