from tierbench.roofline.costs.decisions import decide, learn


def test_a_tree_finds_a_threshold_and_a_word():
    def truth(width, shape):
        return "fast" if width >= 8 and shape == "square" else "slow"

    cases = [(width, shape) for width in (1, 2, 4, 8, 16, 32) for shape in ("square", "tall", "wide")]
    tree = learn([({"width": w, "shape": s}, truth(w, s)) for w, s in cases] * 3)
    for width, shape in [*cases, (64, "square"), (64, "round")]:
        assert decide(tree, {"width": width, "shape": shape}) == truth(width, shape)


def test_one_odd_example_earns_no_question():
    tree = learn([({"width": width}, "odd" if width == 10 else "usual") for width in range(20)])
    assert (tree.fact, tree.outcome) == (None, "usual")
