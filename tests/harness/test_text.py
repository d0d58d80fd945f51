from fractalbench.harness.terminal.text import size


def test_a_size_has_three_digits_and_no_exponent():
    sizes = {999: "999 B", 1000: "0.977 KiB", 999.7 * 2**20: "0.976 GiB", 1536: "1.5 KiB"}
    assert {count: size(count) for count in sizes} == sizes
