"""The cluster that feedline starts by itself, and what it refuses."""

import os

import psutil
import pytest
from support import assert_gone, needs_fork, one_pass, wait_until

import feedline as fl
from feedline.ray import Workers

pytestmark = needs_fork


def test_a_local_cluster_stays_on_loopback_and_goes_with_a_killed_script(start_script):
    script = start_script(
        """
        import sys, feedline as fl
        loader = fl.Loader(fl.source([1, 2, 3]).map(lambda x: -x), workers=fl.ray.Workers(2))
        print("loaded:", list(loader), "ray" in sys.modules)
        input()
        """,
        env={"RAY_ADDRESS": "", "RAY_USE_TLS": "1"},
    )
    assert script.wait_for("loaded:") == "[-1, -2, -3] False"
    words, hosts = [], set()
    for process in script.family:
        try:
            words += process.cmdline()
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert not [word for word in words if word.endswith("dashboard.py")]  # the process that asks for cloud metadata
    [folder] = {word.partition("=")[2] for word in words if word.startswith("--temp_dir=")}
    script.process.kill()
    assert_gone(script.family)
    wait_until(lambda: not os.path.exists(folder), "its folder to go", 20)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"count": 0}, "number of workers"),
        ({"cpus": 0}, "cpus must be a positive"),
        ({"wait": float("nan")}, "wait must be a positive"),
        ({"resources": {"disk": -1}}, "disk must be a positive"),
        ({"resources": ["disk"]}, "must be a mapping"),
        ({"address": 6379}, "must be a string"),
        ({"runtime_env": ["pip"]}, "runtime_env must be a mapping"),
        ({"runtime_env": {"env_vars": {"NAME": object()}}}, "runtime_env must be a mapping of plain data"),
    ],
)
def test_bad_options_are_refused(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Workers(**{"count": 1, **options})


def test_a_malformed_address_is_an_error():
    with pytest.raises(fl.FeedlineError, match=r"can't be used.*Invalid address format"):
        one_pass(fl.source([1]).map(abs), workers=Workers(1, address="no port"))
