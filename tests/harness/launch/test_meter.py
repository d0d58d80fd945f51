import os
import sys

import pytest

from fractalbench.harness.launch import meter, shim
from support import workload
from support.product import logged, processes_in, run


@pytest.mark.parametrize(
    ("output", "expected"), [("250\n", 250), ("70.5 W\n 29.5 W\r\n", 100), ("3 Watts", 3)]
)
def test_the_lines_are_added_up(output, expected):
    assert meter.watts(output) == expected


@pytest.mark.parametrize("output", ["", "[N/A]", "100\n[N/A]", "-5", "1,5", "2 kW", "nan"])
def test_anything_else_is_no_reading(output):
    with pytest.raises(ValueError, match="not a number of watts"):
        meter.watts(output)


def test_a_meter_that_hangs_is_ended_and_reads_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(meter, "PATIENCE_S", 0.2)
    hanging = meter.Meter(
        ["sh", "-c", f"echo 5; sleep 600; : {tmp_path}"], os.environ, tmp_path / "node_0.txt"
    )
    hanging.sample_if_due()
    hanging.close()
    assert capsys.readouterr().err.count("gave no answer") == 1
    assert logged(tmp_path / "node_0.txt", "power_reading") == []
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("command", [["false"], ["no-such-meter"]])
def test_a_meter_that_fails_does_not_cost_the_run(tmp_path, command):
    job = workload.make_job(tmp_path, tmp_path)
    spec = shim.write_launch_file(job, ["echo", "trained"], {}, shim.Power(command, tmp_path / "power"))
    output = run(sys.executable, "-m", shim.__name__, spec, cwd=tmp_path)
    assert "the power meter failed" in output
    assert "trained" in output
