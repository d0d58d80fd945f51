"""Real gloo ranks against one plain float64 model. One launch serves all layouts of its size."""

from functools import cache

import pytest

from support import equivalence

pytestmark = pytest.mark.slow

SHARDED = {"dc_num_shards": [2, 1, 1]}
LAYOUTS = {
    "2 replicas": (2, {}),
    "2 shards": (2, SHARDED),
    "2 shards of the width, from sparse input": (2, {"dc_num_shards": [1, 1, 2], "input": "sparse"}),
    "2 shards with activation checkpointing": (2, SHARDED | {"activation_checkpointing": True}),
    "3 replicas with a short batch": (3, {"global_batch": 5, "local_batch_size": 2}),
    "3 replicas, two of them at times without a sample": (3, {"local_batch_size": 1}),
    "3 uneven shards": (3, {"dc_num_shards": [1, 3, 1]}),
    "2 replicas of 2 shards": (4, SHARDED | {"global_batch": 3, "local_batch_size": 2}),
    "2 replicas of 2 shards, with the collectives of GPUs": (4, SHARDED | {"as_on_accelerators": True}),
    "4 shards, one voxel thick at the bottleneck": (4, {"dc_num_shards": [4, 1, 1]}),
    "2 x 2 x 2 shards": (8, {"dc_num_shards": [2, 2, 2]}),
    "3 x 3 uneven shards, one with two neighbours on two axes": (9, {"dc_num_shards": [3, 3, 1]}),
}
ROUNDED = {
    "fp32": (2, SHARDED | {"precision": "fp32", "local_batch_size": 1}),
    "bf16": (2, SHARDED | {"precision": "bf16"}),
    "fp16": (2, SHARDED | {"precision": "fp16", "activation_checkpointing": True}),
    "fp16 with an idle replica": (2, {"precision": "fp16", "global_batch": 1}),
}


@pytest.fixture(scope="module")
def errors_of(tmp_path_factory, datasets):
    cases = LAYOUTS | ROUNDED

    @cache
    def launch(ranks):
        chosen = {name: changes for name, (count, changes) in cases.items() if count == ranks}
        return equivalence.measure_on_ranks(tmp_path_factory.mktemp("ranks"), datasets, ranks, chosen)

    return lambda name: launch(cases[name][0])[name]


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.install] * (LAYOUTS[name][0] > 8)) for name in LAYOUTS],
)
def test_outputs_gradients_weights_and_metrics_match_one_rank(errors_of, layout):
    assert len(errors_of(layout)) == LAYOUTS[layout][0]
    for found in errors_of(layout):
        equivalence.assert_exact(found)


@pytest.mark.parametrize("layout", ROUNDED)
def test_narrower_precisions_compose_with_layouts(errors_of, layout):
    for found in errors_of(layout):
        equivalence.assert_close(found, ROUNDED[layout][1]["precision"])


@pytest.mark.install
def test_compilation_composes_with_shards_and_checkpointing(tmp_path, datasets):
    # One level and one batch shape, to keep the compiler's work short.
    changes = {
        "torch_compile": True,
        "activation_checkpointing": True,
        "unet_bottleneck_dim": 3,
        "local_batch_size": 1,
    }
    # Nor need it probe the processor and compile the headers of vector instructions.
    env = {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
    cases = {"all": SHARDED | changes}
    for found in equivalence.measure_on_ranks(tmp_path, datasets, 2, cases, lambda _: env)["all"]:
        equivalence.assert_exact(found)
