"""Two hosts, made as network namespaces with their own names, that reach only each other."""

import os
import shutil
import sys
from dataclasses import replace

import pytest

from support import workload
from support.product import logged, run, statistics

# The test's own namespace is host a. It starts host b, joins the two by a cable, and runs a rank on each.
HOSTS = """
set -e
unshare --net --uts sh -c '
    hostname host-b; touch ready
    until ip link show end-b >/dev/null 2>&1; do sleep 0.05; done
    ip address add 192.0.2.2/30 dev end-b; ip link set end-b up; ip link set lo up
    RANK=1 GLOO_SOCKET_IFNAME=end-b exec "$@"' sh "$@" &
trap 'kill $! 2>/dev/null || true' EXIT
hostname host-a
until [ -e ready ]; do sleep 0.05; done
ip link add end-a type veth peer name end-b netns $!
ip address add 192.0.2.1/30 dev end-a; ip link set end-a up; ip link set lo up
RANK=0 GLOO_SOCKET_IFNAME=end-a "$@"
wait $!
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip"), reason="needs Linux with iproute2")
def test_shards_on_two_hosts_compute_what_one_rank_does(tmp_path, datasets):
    changes = workload.SHORT | {"target_dice": 1e-9}
    workload.train(alone := workload.make_job(tmp_path / "alone", datasets, **changes))
    job = workload.make_job(tmp_path, datasets, ranks=2, dc_num_shards=[2, 1, 1], **changes)
    replace(job, nodes=2, ranks_per_node=1).write(tmp_path / "job.json")

    unshare = ("unshare", "--net", "--uts", *(["--map-root-user"] if os.getuid() else []))
    rank = (sys.executable, "-m", "fractalbench.reference", "train", "job.json")
    env = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
    run(*unshare, "sh", "-c", HOSTS, "sh", *rank, cwd=tmp_path, env=env)

    (times,) = logged(job.log, "rank_times")
    assert sorted(one["host"] for one in times["slowest"]) == ["host-a", "host-b"]
    assert logged(job.log, "first_losses")[0] == pytest.approx(logged(alone.log, "first_losses")[0], rel=1e-3)
    assert len(statistics(tmp_path)) == 1
