import math

import pytest

from stream_rl.update.thinning import thinned


@pytest.mark.parametrize("every", [1, 7])
def test_the_number_grows_with_the_logarithm_and_the_work_with_how_far_back_it_goes(every):
    kept = []
    for count in range(1, 3000):
        kept = thinned([*kept, newest := count * every], (), range(0, newest, 5))
        assert len(kept) <= 1.3 * math.log2(count) + 2 and kept[-1] == newest
        for before, after in zip([0, *kept], kept, strict=False):
            assert newest - before <= max(every, 3 * (newest - after + 1))


def test_pinned_ones_stay_and_none_is_kept_from_before_the_log():
    assert thinned([2, 3, 50, 90, 99, 100], {3}, (), oldest=80) == [3, 90, 99, 100]


def test_a_promoted_one_stays_where_either_could_go():
    for promoted in (70, 75):
        assert thinned([50, 70, 75, 85, 99, 100], (), {promoted}) == [50, promoted, 85, 99, 100]
