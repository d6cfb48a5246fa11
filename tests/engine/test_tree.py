from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.engine.builtin.tree import build_tree, pack

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=12)


@given(SEQUENCES)
def test_tree_holds_each_prefix_once_and_a_node_sees_exactly_its_own_prefix(sequences):
    tree = build_tree(sequences)
    assert len(tree) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    for tokens, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == tokens
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [j for j in range(len(tree)) if j <= node < tree.ends[j]] == path[: depth + 1].tolist()


@given(st.lists(SEQUENCES, max_size=6), st.integers(1, 60))
def test_packing_keeps_every_item_in_order_and_within_the_budget(items, budget):
    groups = list(pack(items, lambda item: item, budget))
    assert [item for group in groups for item in group] == items
    for group in groups:
        assert len(group) == 1 or len(build_tree([tokens for item in group for tokens in item])) <= budget
