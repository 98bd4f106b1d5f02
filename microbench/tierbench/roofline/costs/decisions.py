"""Small decision trees that predict which code a backend chooses for a layer, from facts about the layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tierbench.results.costs import Decision
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, WindowProblem

Facts = Mapping[str, int | str]
Example = tuple[Facts, str]

_MAX_DEPTH = 8
_MANY_VALUES_PENALTY = 0.5  # a fact with many values is likelier to fit by chance
_LEAST_GAIN = 0.9  # in nats; more than a split on one odd example among a few would gain


def decide(tree: Decision, facts: Facts) -> str:
    while tree.fact and tree.yes and tree.no:
        tree = tree.yes if _passes_split(facts.get(tree.fact), tree.value) else tree.no
    return tree.outcome


def learn(examples: Sequence[Example], depth: int = _MAX_DEPTH) -> Decision:
    """Grows a tree by choosing the split with the least entropy. A tie goes to the earlier fact."""
    outcomes = Counter(outcome for _, outcome in examples)
    leaf = Decision(outcome=outcomes.most_common(1)[0][0])
    if len(outcomes) == 1 or not depth:
        return leaf
    least, best = _entropy(outcomes) - _LEAST_GAIN, None
    splits = list(_splits(examples))
    choices = Counter(fact for fact, _, _ in splits)
    for fact, value, chosen in splits:
        penalty = _MANY_VALUES_PENALTY * math.log(choices[fact])
        entropy = _entropy(chosen) + _entropy(outcomes - chosen) + penalty
        if entropy < least - 1e-9:
            least, best = entropy, (fact, value)
    if best is None:
        return leaf
    fact, value = best
    yes, no = (
        learn([each for each in examples if _passes_split(each[0].get(fact), value) == side], depth - 1)
        for side in (True, False)
    )
    return leaf if yes == no else Decision(outcome=leaf.outcome, fact=fact, value=value, yes=yes, no=no)


def alignment(*sizes: int) -> int:
    """Returns the largest power of two, up to 64, that divides all the sizes."""
    return math.gcd(64, *sizes)


def shape_facts(problem: Problem) -> dict[str, int | str]:
    """Returns the facts about a problem's shape by which a backend may choose its code."""
    if isinstance(problem, GemmProblem):
        return {"rows": problem.m}
    if not isinstance(problem, WindowProblem):
        return {}
    facts: dict[str, int | str] = {"channel alignment": alignment(problem.channels)}
    if isinstance(problem, ConvProblem):
        channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
        facts |= {
            "group alignment": alignment(channels, filters),
            "group channels": channels,
            "narrowest side": min(channels, filters),
            "keeps channels": int(channels == filters),
            "pixels": problem.batch * math.prod(problem.out_size),
            "taps": math.prod(problem.kernel),
            "stride": max(problem.stride),
        }
    return facts


def _passes_split(known: int | str | None, value: int | str) -> bool:
    return known >= value if isinstance(known, int) and isinstance(value, int) else known == value


def _entropy(outcomes: Counter[str]) -> float:
    total = outcomes.total()
    return sum(count * math.log(total / count) for count in outcomes.values())


def _splits(examples: Sequence[Example]) -> Iterator[tuple[str, int | str, Counter[str]]]:
    """Yields each possible split: a fact, a value, and the outcomes of the examples that pass it."""
    tallies: dict[str, dict[int | str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for facts, outcome in examples:
        for fact, value in facts.items():
            tallies[fact][value][outcome] += 1
    for fact, tally in tallies.items():
        yield from ((fact, value, outcomes) for value, outcomes in tally.items() if isinstance(value, str))
        at_or_above: Counter[str] = Counter()
        for number in sorted((value for value in tally if isinstance(value, int)), reverse=True):
            at_or_above = at_or_above + tally[number]
            yield fact, number, at_or_above
