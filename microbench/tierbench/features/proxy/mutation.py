"""The search's mutation operators: they make random new chains, and random variants of existing ones."""

import math
import operator
import random
from collections.abc import Sequence

from tierbench.features.proxy.chains import Chain, Gene, channel_axis, steps_of, width_of
from tierbench.features.proxy.costs import cost, family_of
from tierbench.features.proxy.layers import DYNAMIC_QUANTIZER, FusedLayer
from tierbench_kernels.problem import Shape

_LANES = 16
_MAX_GENES = 20


class Mutator:
    """`templates` are the workload's distinct layers, and `costs` are the proxy's target costs for them."""

    def __init__(self, templates: Sequence[FusedLayer], costs: Sequence[float], rng: random.Random) -> None:
        self.templates, self.rng = templates, rng
        self._family_costs: dict[str, float] = dict.fromkeys(map(family_of, templates), 0.0)
        for template, each in zip(templates, costs, strict=True):
            self._family_costs[family_of(template)] += each
        self._template_odds = [math.sqrt(each) for each in costs]  # so that small families are drawn too
        operators = [layer.operator for layer in templates]
        self._concats = [index for index, name in enumerate(operators) if name == "Concat"]
        self._quantizers = [index for index, name in enumerate(operators) if name == DYNAMIC_QUANTIZER]
        self._odds_by_shape: dict[Shape, list[float]] = {}

    def new_chain(self) -> Chain:
        """Makes a chain of a few layers. The first is shrunk to about its whole family's target cost."""
        gene = self._random_gene(None)
        template = self.templates[gene.template]
        chain = Chain(template.inputs[0], (gene,))
        share = min(
            1.0, self._family_costs[family_of(template)] * self.rng.uniform(0.2, 1.2) / cost(template)
        )
        by_rows = share ** self.rng.choice((0, 0.5, 1)) if math.prod(_rows(chain.shape)) > 1 else 1.0
        chain = self._scale_rows(chain, by_rows)
        by_input = (share / by_rows) ** self.rng.choice((0, 0.5, 0.5, 1))
        chain = self._scale_input_channels(chain, by_input)
        chain = self._scale_width(chain, 0, share / by_rows / by_input)
        if template.is_dynamic_int8 and self._quantizers:
            chain = chain._replace(genes=(Gene(self.rng.choice(self._quantizers), 0), *chain.genes))
        while self.rng.random() < 0.5:
            chain = self._insert(chain)
        return chain

    def mutated(self, chain: Chain, mate: Chain) -> Chain:
        for _ in range(self.rng.choice((1, 1, 2, 2, 3))):
            chain = self._mutate_once(chain, mate)
        return chain

    def resized(self, chain: Chain) -> Chain:
        """Changes the chain's sizes and keeps its layers."""
        factor, index = math.exp(self.rng.gauss(0, 0.25)), self.rng.randrange(len(chain.genes))
        choice = self.rng.randrange(6)
        if choice in (0, 1):
            return self._scale_rows(chain, factor)
        if choice == 2:
            return self._scale_input_channels(chain, factor)
        chain = self._scale_width(chain, index, factor)
        if choice == 3:  # make up for the new width elsewhere, to keep the same MACs
            if index:
                return self._scale_width(chain, index - 1, 1 / factor)
            return self._scale_input_channels(chain, 1 / factor)
        return self._scale_rows(chain, 1 / factor) if choice == 4 else chain

    def _mutate_once(self, chain: Chain, mate: Chain) -> Chain:
        genes, index, choice = chain.genes, self.rng.randrange(len(chain.genes)), self.rng.randrange(17)
        before, gene, after = genes[:index], genes[index], genes[index + 1 :]
        if choice in (0, 1):
            return self._insert(chain)
        if choice == 2 and len(genes) > 1:  # remove a layer
            return Chain(chain.shape if index else self._shape_at(chain, 1), before + after)
        if choice == 3:  # change a layer's template
            other = self._random_gene(self._shape_at(chain, index))
            return chain._replace(genes=(*before, gene._replace(template=other.template), *after))
        if choice == 4 and index > 1:  # make a layer read an earlier one
            return chain._replace(
                genes=(*before, gene._replace(steps_back=self.rng.randrange(index)), *after)
            )
        if choice == 5:
            return self._prepend(chain)
        if choice == 6:  # crossover
            ending = mate.genes[self.rng.randrange(len(mate.genes)) :]
            return chain._replace(genes=(*before, gene, *ending)[:_MAX_GENES])
        if choice in (8, 9) and mate.shape:  # append the whole mate, which saves the layers that join them
            last = genes[-1]._replace(width=mate.shape[channel_axis(mate.shape)])
            return chain._replace(genes=(*genes[:-1], last, *mate.genes)[:_MAX_GENES])
        if choice == 10 and index:
            return self._branch(chain, index)
        # Use another of the workload's image widths, at the same area.
        if choice == 7 and len(chain.shape) == 4:
            *_, height, width = chain.shape
            new_width = (width, *self.templates[self._random_gene(chain.shape).template].inputs[0])[-1]
            return chain._replace(
                shape=(*chain.shape[:2], max(1, round(height * width / new_width)), new_width)
            )
        return self.resized(chain)

    def _random_gene(self, shape: Shape | None) -> Gene:
        """Draws a gene, favouring the templates whose input is similar to `shape`."""
        odds = self._template_odds
        if shape is not None:
            key = (len(shape), *shape[-1:]) if len(shape) == 4 else (len(shape), *_rows(shape))
            if key not in self._odds_by_shape:
                pairs = zip(self._template_odds, self.templates, strict=True)
                self._odds_by_shape[key] = [
                    each * _similarity(shape, layer.inputs[0]) for each, layer in pairs
                ]
            odds = self._odds_by_shape[key]
        (index,) = self.rng.choices(range(len(odds)), odds)
        return Gene(index, width_of(self.templates[index]))

    def _shape_at(self, chain: Chain, index: int) -> Shape:
        """Returns the shape that a layer at `index` would read."""
        steps = steps_of(chain._replace(genes=chain.genes[:index]), self.templates) if index else None
        return steps[index - 1].layer.output if steps else chain.shape

    def _insert(self, chain: Chain) -> Chain:
        count = len(chain.genes)
        index = self.rng.choice((count, self.rng.randint(1, count)))
        back = self.rng.randrange(index) if self.rng.random() < 0.15 else 0
        shape = self._shape_at(chain, index - back)
        gene = self._random_gene(shape)._replace(steps_back=back)
        if shape and self.rng.random() < 0.5:  # keep the channel count, so that later layers keep their sizes
            gene = gene._replace(width=shape[channel_axis(shape)])
        return chain._replace(genes=(*chain.genes[:index], gene, *chain.genes[index:])[:_MAX_GENES])

    def _branch(self, chain: Chain, index: int) -> Chain:
        """Adds a layer parallel to the one at `index`, and a Concat of the two if the workload has any."""
        gene, other = chain.genes[index], self._random_gene(self._shape_at(chain, index))
        half = self._scale_size(gene.width, 0.5, _LANES)
        if self.rng.random() < 0.5:
            gene, other = gene._replace(width=half), gene._replace(width=max(gene.width - half, _LANES))
        closing = [Gene(self.rng.choice(self._concats), 0)] if self._concats else []
        added = gene, other._replace(steps_back=1), *closing
        return chain._replace(genes=(*chain.genes[:index], *added, *chain.genes[index + 1 :])[:_MAX_GENES])

    def _prepend(self, chain: Chain) -> Chain:
        gene, shape = self._random_gene(chain.shape), chain.shape
        template = self.templates[gene.template]
        if not shape or not template.inputs[0]:
            return chain
        axis, wanted = channel_axis(shape), template.inputs[0]
        sizes = list(shape)
        if template.macs and self.rng.random() < 0.7:
            sizes[axis] = wanted[channel_axis(wanted)]
        if len(shape) == 4 and template.window:
            sizes[2:] = map(operator.mul, shape[2:], template.window.stride)
        return Chain(tuple(sizes), (gene._replace(width=shape[axis]), *chain.genes)[:_MAX_GENES])

    def _scale_rows(self, chain: Chain, factor: float) -> Chain:
        """Scales the batch, rows or height. An image keeps its width if it can, as kernels run along it."""
        shape = list(chain.shape)
        last = len(shape) - (len(shape) > 1)
        axes = [axis for axis in ((0, 2) if len(shape) == 4 else range(last)) if shape[axis] > 1]
        axes = axes or ([3] if len(shape) == 4 else [])
        if axes and factor != 1:
            axis = self.rng.choice(axes)
            shape[axis] = self._scale_size(shape[axis], factor, 1)
        return chain._replace(shape=tuple(shape))

    def _scale_input_channels(self, chain: Chain, factor: float) -> Chain:
        shape, first = list(chain.shape), self.templates[chain.genes[0].template]
        if shape and family_of(first) != "first conv":
            axis = channel_axis(chain.shape)
            head = first.inputs[0][-1] // first.groups if first.kind == "attention" else None
            shape[axis] = self._scale_size(shape[axis], factor, head or self._random_multiple(shape[axis]))
        return chain._replace(shape=tuple(shape))

    def _scale_width(self, chain: Chain, index: int, factor: float) -> Chain:
        genes, gene = list(chain.genes), chain.genes[index]
        genes[index] = gene._replace(
            width=self._scale_size(gene.width, factor, self._random_multiple(gene.width))
        )
        return chain._replace(genes=tuple(genes))

    def _random_multiple(self, size: int) -> int:
        """Draws a multiple to round a size to: usually whole vectors, as remainders are penalised."""
        align = math.gcd(size, _LANES)
        return self.rng.choice((align, align, _LANES, _LANES, 2 * _LANES, 4 * _LANES, max(align // 2, 1)))

    def _scale_size(self, size: int, factor: float, step: int) -> int:
        if factor == 1:
            return size
        scaled = round(size * factor / step) * step
        return max(step, scaled + step * (1 if factor > 1 else -1) * (scaled == size))


def _rows(shape: Shape) -> Shape:
    return (math.prod(shape) // shape[channel_axis(shape)],) if shape else ()


def _similarity(shape: Shape, other: Shape) -> float:
    if (len(shape) == 4) != (len(other) == 4) or not shape or not other:
        return 1e-3
    one, two = (shape[-1], other[-1]) if len(shape) == 4 else (*_rows(shape), *_rows(other))
    return (min(one, two) / max(one, two)) ** 2
