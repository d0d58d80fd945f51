import pytest

from fractalbench.harness.doctor.verdicts import judge
from fractalbench.harness.planning.runnable import parse_systems
from support import faults
from support.product import harness, write_system

HEALTHY = {
    "device": "cuda:0", "machine": {"accelerator_model_name": "H100"}, "precision": "bf16", "step_s": 0.01,
    "unstable": 0, "repeats": 10, "all_reduce_rate": 1e10, "halo_rate": 1e10, "transport": "nccl, NET/IB",
    "file_system": "lustre", "free": 1 << 40,
}  # fmt: skip
SYSTEM = """
{submitter: a, problem: tiny, launcher: {kind: mpi},
 system: {name: b, nodes: 2, ranks_per_node: 2, host_networking: InfiniBand, accelerator_model_name: H100}}
"""


@pytest.mark.parametrize(
    ("change", "topic", "text"),
    [
        ({}, None, None),
        ({"host": "n0", "affinity": "0x100"}, "ranks", "not 2 x 2"),
        ({"device_id": "2"}, "devices", "rank 2 on n1, rank 3 on n1 share"),
        ({"affinity": "0x6"}, "cores", "rank 2 on n1, rank 3 on n1 overlap"),
        ({"step_s": 0.012}, "speed", "slow: rank 3 on n1"),
        ({"unstable": 1}, "stability", "rank 3 on n1"),
        ({"transport": "nccl, NET/Socket"}, "network", "NET/Socket"),
        ({"file_system": "tmpfs"}, "storage", "tmpfs"),
        ({"free": 5}, "disk", "5 B free"),
    ],
)
def test_each_fault_is_named_with_a_remedy(change, topic, text):
    ranks = [
        HEALTHY | {"host": f"n{n // 2}", "affinity": hex(3 << n % 2 * 2), "device_id": str(n)}
        for n in range(4)
    ]
    ranks[3] |= change
    found = [verdict for verdict in judge(parse_systems(SYSTEM, "file")[0], ranks) if verdict.remedy]
    assert [(verdict.topic, text in verdict.text) for verdict in found] == ([(topic, True)] if topic else [])


@pytest.mark.slow
def test_a_real_rank_that_is_slow_and_unstable_is_named(tmp_path):
    write_system(tmp_path, {"ranks_per_node": 2})
    where = ("probe", "reference.model.kernels", "convolve")
    fault = "time.sleep(0.05); arguments = (arguments[0] * (1.001 if call == 9 else 1), *arguments[1:])"
    env = faults.injected(tmp_path, where, fault, rank=1, when="True")
    lines = harness("doctor", "system.yml", cwd=tmp_path, env=env, status=1).splitlines()
    found = {line.split()[1]: line for line in lines if line.startswith(("ok", "FAULT"))}
    assert "slow: rank 1 on " in found["speed"]
    assert ("rank 1 on " in found["stability"], "rank 0" in found["stability"]) == (True, False)
    assert "found 2 ranks on 1 node, as asked" in found["ranks"]
    assert "gloo, TCP" in found["network"]
