from stream_rl.stream.events import AttemptStarted, Try
from stream_rl.worker.claims import Claim, History
from tests.support.events import episode


def test_a_worker_commits_only_below_its_lowest_unfinished_group():
    claim = Claim(0)
    assert [claim.begin(offset) for offset in (3, 5, 6, 5)] == [True, True, True, False]
    points = []
    for offset in (5, 3, 6):
        claim.finish(offset, "group")
        points.append(claim.commit_point)
    assert points == [3, 6, 7]


def test_deaths_count_against_a_group_only_while_it_gets_no_further():
    history, deaths = History(), []
    for attempt, steps in enumerate([1, 2, 2, 2, 0, 3]):
        for event in [AttemptStarted("b0-0", "worker"), *episode(Try(attempt, 0, 0), steps=steps)[:-1]]:
            history.add(attempt, event)
        deaths.append(len(history.unreleased))
    assert deaths == [0, 0, 1, 2, 3, 0]
