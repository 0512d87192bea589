"""The search for a common version, among ranks that are only sets of numbers."""

import random

import pytest
import torch

import weightcast
from weightcast import VersionSearch

RUN = 7


class Host:
    """A channel or a mirror. A version can be pinned while it is the newest, or pinned already."""

    def __init__(self, newest):
        self.newest, self.ranks = newest, []

    def has(self, number):
        return number == self.newest or any(number in rank.pins for rank in self.ranks)


class Rank:
    def __init__(self, host):
        self.host, self.pins = host, set()
        host.ranks.append(self)

    def play(self, search, leads):
        newest = self.host.newest
        self.pins = {number for number, _ in search.candidates if self.host.has(number)}
        if leads:
            self.pins.add(newest)
        return [[number, RUN] for number in self.pins], [newest, RUN]


def play_round(search, ranks, after_each=lambda: None):
    reports = []
    for index, rank in enumerate(ranks):
        reports.append(rank.play(search, search.leader == index))
        after_each()
    return search.advance(*zip(*reports, strict=True))


def test_ranks_on_one_host_need_two_rounds_however_busy_the_learner_is():
    def publish():
        host.newest += 1

    host, search = Host(5), VersionSearch()
    ranks = [Rank(host) for _ in range(4)]
    assert [play_round(search, ranks, publish) for _ in range(2)] == [None, (5, RUN)]


@pytest.mark.parametrize("seed", range(20))
def test_ranks_meet_though_a_relay_skips_versions_and_few_stay_pinned(seed):
    """The relay picks the newest version as it delivers the one before. The learner publishes while
    that is on its way, and pauses for two rounds after each delivery."""
    chance, search = random.Random(seed), VersionSearch()
    source, mirror, on_its_way = Host(10), Host(chance.randint(1, 5)), chance.randint(6, 10)
    ranks = [Rank(host) for host in chance.sample([source, source, mirror, mirror], 4)]
    oldest = ranks[0].host.newest
    for _ in range(4):
        for turn in range(chance.randint(4, 8)):
            if found := play_round(search, ranks):
                assert found[0] >= oldest and all(found[0] in rank.pins for rank in ranks)
                return
            assert len(search.candidates) <= 3
            source.newest += chance.randint(0, 3) * (turn >= 2)
        mirror.newest, on_its_way = on_its_way, source.newest
    pytest.fail("the ranks did not meet within four deliveries")


def test_numbers_of_different_runs_are_never_matched():
    search = VersionSearch()
    assert search.advance([[(90, 1)], [(90, 2)]], [(90, 1), (90, 2)]) is None
    assert (search.candidates, search.leader) == ([], None)
    assert search.advance([[], []], [(3, 2), (4, 2)]) is None  # the mirror has the new run now
    assert search.leader == 1
    assert search.advance([[], [(4, 2)]], [(3, 2), (4, 2)]) is None
    assert search.advance([[(4, 2)], [(4, 2)]], [(4, 2), (4, 2)]) == (4, 2)


def test_status_and_snapshots_give_what_the_search_needs(name):
    weights = {"w": weightcast.TensorInfo((1,), "float32")}
    with weightcast.Publisher(name, weights) as publisher, weightcast.Subscriber(name) as actor:
        assert actor.status()[::2] == (0, "running")
        publisher.publish({"w": torch.ones(1)})
        run = actor.snapshot().run
        assert actor.status()[:3] == (1, run, "running")
        publisher.close()
        assert actor.status()[:3] == (1, run, "finished")
        with weightcast.Subscriber(name) as late:
            assert late.status()[:3] == (1, run, "finished")
        with pytest.raises(KeyError), weightcast.Publisher(name, weights) as successor:
            successor.publish({"w": torch.ones(1)})
            raise KeyError
        assert actor.status()[:3] == (2, run, "lost")
    with weightcast.Publisher(name, weights) as publisher, weightcast.Subscriber(name) as actor:
        publisher.publish({"w": torch.ones(1)})
        assert actor.status().run not in (0, run)
