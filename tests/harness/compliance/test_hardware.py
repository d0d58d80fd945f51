"""Reading the words in which vendors describe their hardware."""

import pytest

from fractalbench.harness.results import capacity, description

GB = 1 << 30


@pytest.mark.parametrize(
    ("text", "gigabytes"),
    [
        ("256 GB DDR4", 256),
        ("DDR5 512GB", 512),
        ("HBM2 32GiB", 32),
        ("8x 64GB", 512),
        ("32 GB x 16", 512),
        ("512 GB (16x 32GB)", 512),
        ("1,024 GB", 1024),
        ("1 024 GB", 1024),
        ("1,048,576 MB", 1024),
        ("1,5 TB", 1536),
        ("2.0 TB", 2048),
        ("1.500 TB", 1536),
        ("0.125 GB", 0.125),
        ("900 GB/s, 96 GB", 96),
    ],
)
def test_a_capacity_is_read_as_it_was_meant(text, gigabytes):
    assert (capacity.capacity_bytes(text), capacity.ambiguity(text)) == (gigabytes * GB, None)


@pytest.mark.parametrize("text", ["", "N/A", "plenty", "512", "9" * 5000])
def test_text_without_a_capacity_has_none(text):
    assert (capacity.capacity_bytes(text), capacity.ambiguity(text)) == (None, None)


def test_a_point_before_three_digits_is_ambiguous():
    assert capacity.capacity_bytes("1.024 GB") is None
    assert "may be 1024 GB or 1.0 GB" in capacity.ambiguity("1.024 GB")


PROCESSOR = "host_processor_model_name"
ACCELERATOR = "accelerator_model_name"
CORES = "host_processor_core_count"


@pytest.mark.parametrize(
    ("field", "declared", "measured", "agree"),
    [
        (PROCESSOR, "AMD EPYC 7763", "AMD EPYC 7763 64-Core Processor", True),
        (PROCESSOR, "Xeon Platinum 8480+", "Intel(R) Xeon(R) Platinum 8480CL", True),
        (PROCESSOR, "NVIDIA Grace", "Neoverse-V2", True),
        (PROCESSOR, "FUJITSU Processor A64FX", "aarch64", True),
        (PROCESSOR, "Intel Xeon 6430", "aarch64", False),
        (PROCESSOR, "Intel Xeon", "AMD EPYC", False),
        (PROCESSOR, "AMD EPYC 9754 128-Core", "AMD EPYC 9755 128-Core Processor", False),
        (PROCESSOR, "Xeon E5-2699 v4", "Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", False),
        (ACCELERATOR, "NVIDIA H100-SXM5-80GB", "NVIDIA H100 80GB HBM3", True),
        (ACCELERATOR, "RTX4090", "NVIDIA GeForce RTX 4090", True),
        (ACCELERATOR, "NVIDIA B200", "NVIDIA GB200", True),
        (ACCELERATOR, "AMD MI250X", "AMD Instinct MI250X / MI250", True),
        (ACCELERATOR, "AMD Instinct MI300A", "AMD Radeon Graphics", True),
        (ACCELERATOR, "NVIDIA A100", "NVIDIA H100 80GB HBM3", False),
        (ACCELERATOR, "NVIDIA L4", "NVIDIA L40", False),
        (ACCELERATOR, "TPU-v5p", "NVIDIA H100 80GB HBM3", False),
        (CORES, "48 computing cores + 4 assistant cores (4 CMGs)", "52", True),
        (CORES, "112", "56", True),
        (CORES, "2x 56", "56", True),
        (CORES, "28 cores", "56", False),
        ("accelerator_memory_capacity", "4x 80GB", "79 GB", True),
        ("host_memory_capacity", "1.024 GB", "1007 GB", True),
        ("host_memory_capacity", "1.024 GB", "24 GB", False),
    ],
)
def test_a_claim_is_refuted_only_where_it_means_other_hardware(field, declared, measured, agree):
    node = {"host_processors_per_node": "2", field: measured}
    assert list(description.contradictions({field: declared}, node)) == ([] if agree else [field])
