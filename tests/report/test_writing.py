"""That the report is right at any length, and costs a run neither time nor its life."""

import json
import shutil

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reeltrain import Recipe, ReeltrainError
from reeltrain.data.media.write import write_video
from reeltrain.results.report.charts import METRICS, run_charts
from reeltrain.results.report.curves import BINS, Curve, LogCurves
from reeltrain.results.report.gallery import SMALL_BYTES, Previews
from reeltrain.results.report.page import Report, ReportWriter
from reeltrain.runs.folder import RunFolder
from reeltrain.training.monitor import Monitor
from tests.report.logs import append
from tests.support.runs import metrics, train


def drawn(folder, chart="loss"):
    """The points of a chart's first line, by step."""
    figure = folder.report.read_text(encoding="utf-8").partition(f'id="chart-{chart}"')[2]
    line = json.loads(figure.partition('application/json">')[2].partition("</script>")[0])["lines"][0]
    return dict(zip(line["steps"], line["values"], strict=True))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6))
def test_a_curve_is_the_same_however_its_values_arrive(sizes):
    values = np.random.default_rng(0).normal(size=sum(sizes))
    steps, whole, parts = np.arange(len(values), dtype=float), Curve(), Curve()
    whole.extend(steps, values)
    for part in np.split(np.arange(len(values)), np.cumsum(sizes)[:-1]):
        parts.extend(steps[part], values[part])
    np.testing.assert_allclose(parts.points(), whole.points(), atol=1e-9)
    assert min(len(values), BINS // 2) <= len(parts.points().steps) <= BINS
    assert (parts.points().low.min(), parts.points().high.max()) == (values.min(), values.max())
    assert parts.total == pytest.approx(values.sum())


def test_a_million_steps_make_a_small_page_and_are_read_once(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.write_text(
        "".join(f'{{"step":{n},"loss":{2 if n <= 500_000 else 1}}}\n' for n in range(1, 10**6 + 1))
    )
    report = Report(folder)
    report.write(10**6)
    assert folder.report.stat().st_size < 100_000
    before = drawn(folder)
    assert {loss for step, loss in before.items() if step < 450_000} == {2}
    assert {loss for step, loss in before.items() if step > 550_000} == {1}

    folder.metrics.write_bytes(folder.metrics.read_bytes().replace(b":2}", b":7}"))  # it must not look here again
    append(folder.metrics, ({"step": 10**6 + n, "loss": 1} for n in range(1, 5000)))
    report.write(10**6 + 4999)
    assert max(drawn(folder).values()) == 2
    assert max(drawn(folder)) > 10**6


def test_damaged_and_unfinished_rows_are_passed_over(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(b'{"step":1,"loss":1}\n\0\0\n[]\n{"step":2,"loss":null}\n{"step":3,"lo')
    log = LogCurves(path, ["loss"])
    log.catch_up()
    with open(path, "ab") as file:
        file.write(b'ss":3}\n')
    log.catch_up()
    assert log.curves["loss"].points().steps.tolist() == [1, 3]


def test_a_spike_shows_in_the_loss_and_does_not_flatten_the_speed(tmp_path):
    rows = ({"step": n, "loss": 5 if n == 777 else 1, "step_seconds": 90 if n == 1 else 1} for n in range(1, 5000))
    append(tmp_path / "log.jsonl", rows)
    log = LogCurves(tmp_path / "log.jsonl", METRICS)
    log.catch_up()
    charts = run_charts(log.curves, {}, None, 4999)
    assert charts["loss"].y.high > 5
    assert 1 < charts["seconds"].y.high < 5


@pytest.mark.parametrize("losses", [[0.0], [1.0, 1.0], [-3.0, 2.0], [1e-30, 1e30]])
def test_odd_losses_can_be_drawn(tmp_path, losses):
    folder = RunFolder(tmp_path)
    append(folder.metrics, ({"step": n, "loss": loss, "step_seconds": 0} for n, loss in enumerate(losses, start=1)))
    Report(folder).write(len(losses))
    assert list(drawn(folder).values()) == losses


def test_the_png_follows_the_loss(tmp_path):
    folder = RunFolder(tmp_path)
    append(folder.metrics, ({"step": n, "loss": 2 - n / 100} for n in range(1, 101)))
    Report(folder).write(100)
    pixels = np.asarray(Image.open(folder.loss_plot)).astype(int)[50:]  # below the legend
    rows, columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 150)
    assert np.ptp(columns) > 0.8 * pixels.shape[1]
    assert np.corrcoef(rows, columns)[0, 1] > 0.99


def test_a_large_sample_gets_one_small_copy(tmp_path):
    sample = tmp_path / "sample.mp4"
    write_video(sample, np.random.default_rng(0).integers(0, 256, (5, 360, 640, 3), np.uint8), 16)
    copy = Previews(tmp_path / "copies").of(sample)
    assert copy.stat().st_size <= SMALL_BYTES < sample.stat().st_size
    with av.open(copy) as reader:
        assert [(frame.width, frame.height) for frame in reader.decode(video=0)] == [(512, 288)] * 5
    made = copy.stat().st_mtime_ns
    assert Previews(tmp_path / "copies").of(sample).stat().st_mtime_ns == made


def test_the_page_does_not_name_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home := tmp_path / "alice"))
    folder = RunFolder(tmp_path / "run")
    append(folder.skipped, [{"path": str(home / "caf\udce9.mp4"), "reason": f"{home / 'a.txt'} is empty"}])
    folder.recipe.write_text(f"model:\n  name: {home / 'wan'}\n")
    Report(folder).write(0)
    page = folder.report.read_text(encoding="utf-8")
    assert "a.txt is empty" in page
    assert "alice" not in page


@pytest.mark.parametrize(("cost", "pause"), [(0, 10), (1, 200), (10**6, 600)])
def test_a_slower_write_is_done_less_often(tmp_path, cost, pause):
    """On this clock a step takes a second, and a write takes `cost`."""
    folder, written, step = RunFolder(tmp_path), [], 0
    writer = ReportWriter(folder, lambda: step + cost * (len(written) + folder.report.exists()))
    for step in range(1, 700):
        writer.write_if_due(step)
        if folder.report.exists():
            written.append(step)
            folder.report.unlink()
    assert written == list(range(1, 700, pause))


def test_a_report_that_cannot_be_written_is_one_warning(wan, clips, tmp_path, caplog):
    with RunFolder(tmp_path).locked():
        (tmp_path / "loss.png").mkdir()
    train(wan, clips, tmp_path)
    assert metrics(tmp_path, "step") == [1, 2, 3, 4]
    assert caplog.text.count("Training is not affected") == 1


def test_the_page_follows_a_run_through_a_stop_and_a_resume(wan, clips, tmp_path):
    folder = RunFolder(tmp_path)
    with pytest.raises(ReeltrainError, match="Stopped"):
        train(wan, clips, tmp_path, "train.max_minutes=1e-9")
    assert ">Stopped<" in folder.report.read_text(encoding="utf-8")
    train(wan, clips, tmp_path, "checkpoint.every=2")
    shutil.rmtree(folder.checkpoint_path(4))  # as if it had been killed before that save
    train(wan, clips, tmp_path, "train.steps=3")
    assert list(drawn(folder)) == [1, 2, 3]
    assert ">Finished<" in folder.report.read_text(encoding="utf-8")


def test_the_page_is_there_from_the_first_step(tmp_path):
    monitor = Monitor(Recipe(), folder := RunFolder(tmp_path), 0)
    monitor.log_step({"step": 1, "loss": 0.5})
    assert drawn(folder) == {1: 0.5}
    assert ">Training<" in folder.report.read_text(encoding="utf-8")
