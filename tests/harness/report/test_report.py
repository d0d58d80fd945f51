import base64
import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest

from fractalbench.harness.compliance.checker import check_paths, check_result
from fractalbench.harness.report import figures, pictures, plots
from fractalbench.harness.report.leaderboard import Leaderboard
from fractalbench.reference.datagen import sparse, volumes
from support import workload
from support.forgery import Edit, variant
from support.product import HARNESS, result_in, start, summary_of

ODD = '=1+1;@A <script>alert(1)<b> & "x"'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.addresses = "", set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows(folder):
    with open(folder / "report/leaderboard.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_results_page_is_whole_and_loads_nothing(campaign):
    page = Page(result_in(campaign[0]) / "report.html")
    assert f"{summary_of(result_in(campaign[0]))['fom']:.0f}" in page.text
    assert "Passed the compliance check" in page.text
    assert [address.split(";")[0] for address in page.addresses] == ["data:image/svg+xml"] * 3 + [
        "data:image/png"
    ]
    assert not {"script", "link"} & page.tags
    assert base64.b64decode(page.addresses[3].split(",")[1]).startswith(b"\x89PNG")


def test_results_are_ranked_from_their_logs_and_broken_ones_stand_apart(here, result, tmp_path):
    for name, pace in (("slow", 50), ("quick", 1), ("near", 1.0005), ("boastful", 2), ("garbled", 3)):
        variant(result, tmp_path / "tree", system=name, pace=pace)
    results = tmp_path / "tree/local/results"
    (results / "boastful/tiny/summary.json").write_text(json.dumps(summary_of(result)))
    (results / "garbled/tiny/result_0.txt").write_bytes(b"\0" * 99)
    output = here("report", "tree")

    found = rows(tmp_path)
    assert [(row["place"], row["system"]) for row in found[:3]] == [
        ("1", "quick"),
        ("2", "near"),
        ("3", "slow"),
    ]
    assert ("2" in found[0]["within_noise_of"], found[0]["energy_j"]) == (True, "")
    assert [(row["place"], row["reason"][:5]) for row in found[3:]] == [("", "SUB-4"), ("", "LOG-1")]
    assert float(found[2]["fom"]) == pytest.approx(summary_of(result)["fom"] / 50)
    assert output.count("not ranked") == 2


def test_the_files_are_written_though_nobody_reads_the_table(result, tmp_path):
    with start(HARNESS, "report", result, cwd=tmp_path) as child:
        child.stdout.close()
    assert rows(tmp_path)[0]["system"] == "box"


def test_results_far_apart_are_not_within_the_noise(result):
    verdicts = [check_result(result) for _ in range(3)]
    for verdict, fom in zip(verdicts, (100, 91, 70), strict=True):
        verdict.summary |= {"fom": fom, "fom_interval": [fom - 5, fom + 5]}
    assert [entry.within_noise_of for entry in Leaderboard.of(verdicts).boards[0].entries] == [[2], [1], []]


def test_own_code_that_no_point_vouches_for_is_ranked_apart(result):
    ours, theirs = check_result(result), check_result(result)
    theirs.summary |= {"implementation": "mine", "convergence": "not compared"}
    assert [board.apart for board in Leaderboard.of([ours, theirs]).boards] == [False, True]


def test_a_vendors_text_stays_text(here, result, tmp_path):
    variant(result, tmp_path / "tree", submitter=ODD, system="-2+[red]3")
    with Edit(variant(result, tmp_path / "tree", system="broken\x1b[2J")) as log:
        log["submission_benchmark"] = "<img src=x>"
    output, page = here("report", "tree"), Page(tmp_path / "report/leaderboard.html")
    assert ("-2+[red]3" in output, "\x1b" in output) == (True, False)
    assert (ODD in page.text, "<img src=x>" in page.text, {"script", "img"} & page.tags) == (
        True,
        True,
        set(),
    )
    assert (rows(tmp_path)[0]["submitter"][:9], rows(tmp_path)[0]["system"]) == ("'=1+1;'@A", "'-2+[red]3")
    (board,) = json.loads((tmp_path / "report/leaderboard.json").read_text())["boards"]
    assert board["entries"][0]["summary"]["submitter"] == ODD


@pytest.mark.parametrize("quantity", ["fom", "step_time_s"])
def test_a_studys_plot_has_its_points_and_the_ideal_line(here, study, tmp_path, monkeypatch, quantity):
    here("report", study[0] / "results")
    assert len(Page(tmp_path / "report/leaderboard.html").addresses) == 2
    monkeypatch.setattr(plots, "_address", lambda axes: axes)
    verdicts = check_paths([study[0] / "results"])
    ideal, measured = plots.scaling(Leaderboard.of(verdicts).studies[0], quantity).lines
    one, two = (verdict.summary[quantity] * (1 if quantity == "fom" else 1000) for verdict in verdicts)
    assert measured.get_xydata().tolist() == [[1, one], [2, two]]
    assert list(ideal.get_ydata()) == pytest.approx([one, one * (2 if quantity == "fom" else 0.5)])


def test_in_a_weak_study_the_ideal_step_time_is_flat(result, monkeypatch):
    monkeypatch.setattr(plots, "_address", lambda axes: axes)
    verdicts = [check_result(result), check_result(result)]
    for verdict, ranks, step in zip(verdicts, (1, 2), (0.04, 0.05), strict=True):
        verdict.summary["layout"] |= {"ranks": ranks, "replicas": ranks, "global_batch_size": 4 * ranks}
        verdict.summary |= {
            "study": {"name": "a", "scaling": "weak"},
            "step_time_s": step,
            "voxels_per_s": ranks / step,
        }
    axes = plots.scaling(Leaderboard.of(verdicts).studies[0], "step_time_s")
    assert list(axes.lines[0].get_ydata()) == pytest.approx([40, 40])
    assert [label.get_text() for label in axes.texts] == ["100%", "80%"]


def test_each_figure_shows_its_own_column():
    columns = (
        "epoch",
        "overall_loss",
        "val_loss_avg",
        "val_dice",
        "train_dice",
        "epoch_duration",
        "validation_duration",
    )
    drawn = figures.run_figures([{name: str(number) for number, name in enumerate(columns, start=1)}], 0.95)
    first = {name: figure.axes[0].lines[0].get_ydata()[0] for name, figure in drawn.items()}
    assert first == {"train_loss": 2, "val_loss": 3, "val_dice": 4, "epoch_time": 6}


def test_a_mask_panel_is_labelled_with_the_class_that_it_shows():
    colours = sparse.colours(volumes.palette(workload.settings()))
    volume = sparse.SparseVolume(8, np.array([9], "<u4"), np.array([4], np.uint8))
    mask = pictures.slices(volume, 0, colours, None).axes[1]
    assert mask.get_title() == "mask: class 4"
    assert (mask.images[0].get_array()[1, 1] == colours[4]).all()
    assert [len(axes.collections) for axes in pictures.volume_in_3d(volume, 0, colours).axes] == [1, 1]
