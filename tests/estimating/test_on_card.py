"""Estimates on the simulated card, judged by the driver's count for plain Gluon."""

import pytest

from benchmarks.estimates import METHODS, judge_on_card


@pytest.mark.parametrize("name", ["resnet18_v1", "cifar_resnext29_32x4d"])
def test_both_methods_count_the_pools_rounding(name):
    row = judge_on_card(name)
    for method in METHODS:
        assert -0.03 < row[method] < 0.1 and "refused" not in row[f"max_batch, {method}"], row


def test_max_batch_leaves_room_for_a_fused_rnns_last_step():
    row = judge_on_card("GRU, fused")
    assert all(int(row[f"max_batch, {method}"]) < row["batch"] for method in METHODS), row
