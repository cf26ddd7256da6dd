"""What the tests that need several hosts, or that watch a job under way, have in common."""

import functools
import subprocess
import time

import pytest


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@functools.cache
def allows_namespaces():
    return subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "--uts", "true"]).returncode == 0


def across_hosts(repo, hosts, *options):
    """The launcher's part of a command line, for one rank on each of `hosts` network namespaces."""
    if not allows_namespaces():
        pytest.skip("this machine does not allow network namespaces")
    return [str(word) for word in (repo / "scripts" / "netns", "--hosts", hosts, *options, "--")]
