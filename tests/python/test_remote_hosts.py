"""Through a remote, hosts are independent: eight of them, in namespaces, follow through S3."""

import subprocess
import sys
from pathlib import Path

import pytest

import remote_hosts
import servers
from remote_hosts import CUT_OFF, HEALTHY, LATE

pytestmark = pytest.mark.heavy

VERSIONS = 48


@pytest.fixture(scope="module")
def network():
    try:
        with remote_hosts.cluster_with_s3(8) as found:
            yield found
    except servers.UnavailableError as error:
        pytest.skip(str(error))


def test_late_slow_cut_off_and_killed_hosts_hold_nobody_up_and_all_end_on_the_last_version(network):
    outcome = remote_hosts.run(*network, troubled=True, versions=VERSIONS)
    assert outcome.published[0] == VERSIONS
    assert outcome.last == [outcome.published] * 8
    assert outcome.counts[:HEALTHY] == [VERSIONS] * HEALTHY
    assert outcome.counts[LATE] <= VERSIONS // 2 + 1
    assert outcome.counts[CUT_OFF] <= VERSIONS // 3 + 2


def test_the_learners_host_uploads_no_more_for_eight_hosts_than_for_one(network):
    """What does grow is its requests for the hosts' reports."""
    sizes = {"elements": 32 << 20, "versions": 4, "period": 0}
    one, eight = (remote_hosts.run(*network, host_count=n, **sizes) for n in (1, 8))
    assert eight.last == [eight.published] * 8
    assert 64 << 20 < eight.sent_bytes < 1.1 * one.sent_bytes


def test_the_benchmark_through_a_folder_runs():
    script = Path(remote_hosts.__file__).with_name("remote.py")
    output = subprocess.check_output([sys.executable, script, "folder", "--rounds=2"], text=True)
    assert [line.split()[0] for line in output.splitlines()] == ["weightcast", "safetensors"]
