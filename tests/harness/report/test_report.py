import base64
import csv
import json
import shutil
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from fractalbench.harness.compliance.checker import check_paths, check_result
from fractalbench.harness.report import exports, figures, pages, pictures, plots, tables, trend_plots
from fractalbench.harness.report.leaderboard import Leaderboard
from fractalbench.harness.report.names import FileNames
from fractalbench.harness.report.publish import write_report
from fractalbench.harness.results.audit_record import AuditRecord
from fractalbench.harness.scoring.estimate import Estimate
from fractalbench.reference.datagen import sparse, volumes
from support import timings, workload
from support.forgery import Edit, variant
from support.instances import throughput_result
from support.product import HARNESS, result_in, run, start, summary_of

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


def files_below(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_second_report_removes_what_the_first_wrote_and_nothing_else(here, result, tmp_path):
    variant(result, tmp_path / "tree", system="gone")
    throughput_result(tmp_path / "tree", 5)
    in_a_study = timings.verdict(timings.summary([4] * 5, study={"name": "a", "scaling": "strong"}))
    leaderboard = Leaderboard.of(check_paths([tmp_path / "tree"]))
    out = tmp_path / "report"
    write_report(replace(leaderboard, studies=Leaderboard.of([in_a_study]).studies), out)
    boards = {"leaderboard.html", "leaderboard.csv", "leaderboard.json"}
    suffixes = sorted(name.rpartition(".")[2] for name in files_below(out) - boards)
    assert suffixes == ["csv", "html", "html", "png", "png"]

    own = {"pages/notes.html", "scaling-mine-fom.png"}
    for name in own:
        (out / name).write_text("mine")
    here("report", result)
    assert files_below(out) == boards | own | {"pages/local-box-tiny.html"}


@pytest.mark.parametrize(
    "index",
    [
        "not JSON",
        "[]",
        '{"boards": [{"entries": [{"place": 1}]}], "studies": []}',
        '{"boards": [{"entries": [{"page": "pages/../../a.html"}]}], "throughput_boards": [], "studies": []}',
    ],
)
def test_an_odd_index_of_an_earlier_report_removes_nothing(tmp_path, index):
    (tmp_path / "report/pages").mkdir(parents=True)
    (tmp_path / "report/leaderboard.json").write_text(index)
    own = {"a.html", "report/throughput.csv"}
    for name in own:
        (tmp_path / name).write_text("mine")
    write_report(leaderboard_of(), tmp_path / "report")
    assert own < files_below(tmp_path)


def leaderboard_of(*summaries, **options):
    return Leaderboard.of([timings.verdict(summary) for summary in summaries], **options)


def test_results_far_apart_are_not_within_the_noise():
    summary = timings.summary([4] * 5)
    scores = [replace(summary.score, fom=Estimate.around(fom, 5)) for fom in (100, 91, 70)]
    (board,) = leaderboard_of(*(replace(summary, score=score) for score in scores)).boards
    assert [list(entry.within_noise_of) for entry in board.entries] == [[2], [1], []]


def test_own_code_that_no_point_vouches_for_is_ranked_apart():
    ours, theirs = timings.summary([4] * 5), timings.summary([4] * 5, implementation="mine")
    assert [board.apart for board in leaderboard_of(ours, theirs).boards] == [False, True]


def test_at_equal_epochs_the_faster_machine_beats_the_luckier_one_and_each_batch_stands_apart():
    results = (
        timings.summary([3] * 5, epoch_s=10, system="lucky"),
        timings.summary([5] * 5, epoch_s=8, system="fast"),
        timings.summary([9] * 5, epoch_s=4, system="big batch", batch=8),
        timings.summary([2] * 5, epoch_s=9, system="tuned", division="open"),
    )

    def standings(**options):
        boards = leaderboard_of(*results, **options).boards
        return [[entry.summary.system for entry in board.entries] for board in boards]

    assert standings() == [["lucky", "big batch", "fast"], ["tuned"]]
    assert standings(at_equal_epochs=True) == [["fast", "lucky"], ["big batch"], ["tuned"]]
    small, large, tuned = leaderboard_of(*results, at_equal_epochs=True).boards
    assert [entry.equal_epochs.fom.value for entry in small.entries] == pytest.approx([1e6 / 32, 1e6 / 40])
    assert (small.shared_epochs, large.shared_epochs, tuned.entries[0].equal_epochs) == (4, 9, None)
    assert not [name for name in tables.board_table(tuned).header if name.startswith("FOM at")]


def test_the_published_leaderboard_is_fit_for_a_slide(here, tmp_path):
    shutil.copytree(timings.H100.parents[2], tmp_path / "tree/site/fractalbench")
    h100 = tmp_path / "tree/site/fractalbench/results/one-h100/medium"
    (h100 / "report.html").write_text("<script>the submitter's own page</script>")
    here("report", h100, "--equal-epochs")

    board = Page(tmp_path / "report/leaderboard.html")
    for text in ("NVIDIA H100 80GB HBM3", "bf16", "2026-12-25", "7.871", "FOM at 4 epochs", "3 to 8 epochs"):
        assert text in board.text
    assert "energy" not in board.text
    (link,) = board.addresses
    page = Page(tmp_path / "report" / link)
    assert ("script" in page.tags, "fastest" in page.text, "varies by luck" in page.text) == (
        False,
        True,
        True,
    )
    (row,) = rows(tmp_path)
    assert (row["equal_epochs"], row["ranked_by"], list(row)[-1]) == (
        "4.0",
        "equal_epochs_fom",
        "format_version",
    )
    assert 1e6 / 36.5 < float(row["equal_epochs_fom"]) < 1e6 / 36.1


def good_audit(result):
    verdict = check_result(result)
    return AuditRecord(
        result=str(result),
        campaign=verdict.campaign,
        result_digest=verdict.digest,
        passed=True,
        date="2026-01-31T09:30:00Z",
        runs=[0, 1, 2, 3, 4],
        rerun=2,
        precision="fp32",
        reference_digest="0" * 64,
        faults={},
    )


def test_a_result_is_audited_only_on_a_reviewers_word(here, result, tmp_path):
    for folder in (result, tmp_path):
        good_audit(result).write(folder / "audit.json")
    assert "audit" not in here("report", "results")
    assert "inside the submission" in here("report", "results", "--audits", result / "audit.json", status=2)

    assert "audited, with a rerun" in here("report", "results", "--audits", "audit.json")
    assert rows(tmp_path)[0]["audit"] == "audited, with a rerun"
    for name in ("leaderboard.html", "pages/local-box-tiny.html"):
        assert "audited, with a rerun" in Page(tmp_path / "report" / name).text.lower()


def test_a_fault_that_was_mended_since_the_audit_does_not_turn_it_red(here, result, tmp_path):
    record = replace(good_audit(result), passed=False, faults={"SUB-4": "summary.json: it cannot be read"})
    record.write(tmp_path / "audit.json")
    here("report", "results", "--audits", "audit.json")
    assert 'class="audit">audited' in (tmp_path / "report/leaderboard.html").read_text()
    assert 'class="verdict passed">Audited' in (tmp_path / "report/pages/local-box-tiny.html").read_text()


def test_a_notebooks_backend_does_not_break_the_pictures(tmp_path):
    script = (
        "from fractalbench.harness.report import pictures, plots; plots.new_axes().figure.savefig('a.png')"
    )
    run(
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
        env={"MPLBACKEND": "module://matplotlib_inline.backend_inline"},
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_an_interval_without_an_end_is_drawn_as_one():
    wild = timings.summary([1, 1, 4, 12, 12], study={"name": "a", "scaling": "strong"})
    leaderboard = leaderboard_of(wild)
    assert wild.as_json()["fom_interval"][1] is None
    page = pages.leaderboard_page(leaderboard).decode()
    assert (page.count('class="runs-on"'), "to unbounded" in page) == (1, True)
    axes = trend_plots.fom_against_ranks(leaderboard.studies[0])
    ((bottom, top),) = axes.collections[0].get_segments()
    assert bottom[1] < wild.fom < top[1] == axes.get_ylim()[1]


@pytest.mark.parametrize(
    ("epochs", "epoch_s", "explanation"),
    [
        ([4, 3, 3, 5, 8], 8, "3 to 8 epochs"),
        ([4] * 5, [8, 8, 9, 10, 12], "speed varied, from 8.0000 to 12.000 s"),
        ([100, 100, 100, 100, 101], [8, 8, 9, 10, 12], "speed varied"),
    ],
)
def test_a_wide_spread_is_put_down_to_its_own_cause(epochs, epoch_s, explanation):
    assert explanation in tables.wide_spread(timings.summary(epochs, epoch_s=epoch_s))
    assert tables.wide_spread(timings.summary([4] * 5)) is None


def test_the_fastest_and_the_failed_run_are_marked_as_dropped():
    table = tables.run_table(timings.summary([4, 3, 1, 5, 8], failed={2}))
    assert [row[table.header.index("dropped")] for row in table.rows] == ["", "fastest", "failed", "", ""]


def test_names_that_spell_alike_get_files_of_their_own():
    names = FileNames()
    taken = [names.take(*words) for words in (("a", "b"), ("A-b",), ("a", "b", "2"), ("../a", "b/"))]
    assert taken == ["a-b", "a-b-2", "a-b-2-2", "a-b-3"]


def test_communication_is_split_where_the_log_splits_it():
    first = check_result(timings.H100).runs[0]
    assert list(plots.time_parts(first)) == ["input", "compute", "communication", "validation", "rest"]
    times = first.values["rank_times"]
    kinds = {"halo_s": [0, 0, 1.0, 9, 9], "norm_s": [0, 0, 0.5, 9, 9], "gradients_s": [0, 0, 0.25, 9, 9]}
    split = times | {"quantiles": times["quantiles"] | kinds}
    parts = plots.time_parts(replace(first, values=first.values | {"rank_times": split}))
    assert [parts.get(name) for name in ("halo", "norm", "gradients", "communication")] == [
        1,
        0.5,
        0.25,
        None,
    ]
    assert sum(parts.values()) == pytest.approx(36.205)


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
def test_a_studys_plot_has_its_points_and_the_ideal_line(here, study, tmp_path, quantity):
    here("report", study[0] / "results")
    addresses = Page(tmp_path / "report/leaderboard.html").addresses
    assert len([address for address in addresses if address.startswith("data:")]) == 2
    verdicts = check_paths([study[0] / "results"])
    draw = trend_plots.fom_against_ranks if quantity == "fom" else trend_plots.step_time_against_ranks
    ideal, measured = draw(Leaderboard.of(verdicts).studies[0]).lines
    one, two = (
        getattr(verdict.summary, quantity) * (1 if quantity == "fom" else 1000) for verdict in verdicts
    )
    assert measured.get_xydata().tolist() == [[1, one], [2, two]]
    assert list(ideal.get_ydata()) == pytest.approx([one, one * (2 if quantity == "fom" else 0.5)])


def test_in_a_weak_study_the_ideal_step_time_is_flat(tmp_path):
    summaries = []
    for ranks, step in ((1, 0.04), (2, 0.05)):
        summary = timings.summary([4] * 5, study={"name": "a", "scaling": "weak"})
        layout = replace(summary.layout, ranks=ranks, replicas=ranks, global_batch_size=4 * ranks)
        summaries.append(replace(summary, layout=layout, step_time_s=step, voxels_per_s=ranks / step))
    leaderboard = leaderboard_of(*summaries)
    axes = trend_plots.step_time_against_ranks(leaderboard.studies[0])
    assert list(axes.lines[0].get_ydata()) == pytest.approx([40, 40])
    assert [label.get_text() for label in axes.texts] == ["100%", "80%"]

    written = write_report(replace(leaderboard, boards=[]), tmp_path)
    assert [path.read_bytes()[:4] for path in written if "scaling" in path.name] == [b"\x89PNG"] * 2


@pytest.mark.parametrize(
    ("epochs", "times", "efficiencies"),
    [
        ((3, 3, 1), ["8.000", "4.000", "8.000, cold"], ["100%", "100%", "44%, cold"]),
        ((1, 3, 1), ["14.000, cold", "4.000", "8.000, cold"], ["100%, cold", "70%, cold", "44%, cold"]),
    ],
)
def test_a_study_compares_a_cold_epoch_only_with_a_cold_one(epochs, times, efficiencies):
    summaries = []
    for ranks, count in zip((1, 2, 4), epochs, strict=True):
        study = {"name": "a", "scaling": "strong"}
        summary = timings.summary([count] * 5, epoch_s=8 / ranks, cold_s=6, study=study)
        summaries.append(replace(summary, layout=replace(summary.layout, ranks=ranks)))
    leaderboard = leaderboard_of(*summaries)
    table = tables.study_table(leaderboard.studies[0])
    columns = dict(zip(table.header, map(list, zip(*table.rows, strict=True)), strict=True))
    assert (columns["epoch (s)"], columns["epoch efficiency"]) == (times, efficiencies)
    points = json.loads(exports.as_json(leaderboard))["studies"][0]["points"]
    assert [point["epoch_efficiency_is_cold"] for point in points] == ["cold" in one for one in efficiencies]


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
