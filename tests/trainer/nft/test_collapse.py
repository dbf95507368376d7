import pytest

from dynsc.metrics.gain import compare_scores
from dynsc_trainer.nft.collapse import list_collapse_signs
from tests.support.scores import EMPTY, create_score

BASE = [create_score(0.5, index % 8) for index in range(40)]


@pytest.mark.parametrize(
    ("trained", "sign"),
    [
        ([create_score(0.1, index % 8, size=0.2) for index in range(40)], "size changed by +100%"),
        ([create_score(0.1, index % 8, motion=0.05) for index in range(40)], "motion changed by -50%"),
        ([create_score(0.1, 0)] * 40, "diversity fell by 100%"),
        (BASE[:20] + [EMPTY] * 20, "videos with no subjects rose from 0% to 50%"),
        ([create_score(1.0, index % 8) for index in range(40)], "the six metrics are 100% worse"),
    ],
)
def test_each_kind_of_collapse_is_named(trained, sign):
    assert sign in list_collapse_signs(compare_scores(BASE, trained))


def test_small_constraint_violation_or_one_outlier_is_no_collapse():
    slightly = [create_score(0.1, index % 8, size=0.115) for index in range(40)]
    outlier = [create_score(0.1, 0, size=2.0), *BASE[1:]]
    for trained in (slightly, outlier):
        assert compare_scores(BASE, trained).faults
        assert not list_collapse_signs(compare_scores(BASE, trained))
