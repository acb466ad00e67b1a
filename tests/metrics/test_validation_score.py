"""Scores during a run. tests/parallel/test_same_run.py has them on several ranks."""

import signal

import pytest

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.runs.ref import RunRef
from reeltrain.sampling.metrics.detectors import Detector
from reeltrain.training import trainer, validation
from reeltrain.training.stopping import Stopped
from reeltrain.training.validation import RunSampler
from tests.support.runs import assert_same_run, metrics, train

SMALL = ["model.config.num_layers=1", "data.resolution=16", "data.frames=8", "data.held_out=0.3", "train.steps=6"]
SMALL += ["validation.every=2", "validation.steps=2", "optimizer.lr=0.01", "checkpoint.keep=1"]


@pytest.fixture(scope="module")
def scored(dino, real):
    keys = [f"validation.score.features={dino}", "validation.score.count=3", "validation.score.real_count=5"]
    return lambda out, *more: train("tiny", real, out, *SMALL, *keys, "validation.best=kvd", *more)


@pytest.fixture(scope="module")
def unbroken(scored, tmp_path_factory):
    return scored(tmp_path_factory.mktemp("scored") / "run")


def scores(run):
    return list(read_rows(run / "scores.jsonl"))


def test_scores_reach_the_logs_and_the_report_and_leave_training_alone(unbroken, real, tmp_path):
    rows = scores(unbroken)
    assert [(row["step"], row["generated"], row["real"], row["frames"]) for row in rows] == [
        (step, 3, 5, 8) for step in (0, 2, 4, 6)
    ]
    assert len({row["kvd"] for row in rows}) == 4
    assert [row.get("kvd") for row in metrics(unbroken)] == [kvd for row in rows[1:] for kvd in (None, row["kvd"])]
    page = (unbroken / "report.html").read_text()
    assert 'id="chart-kvd"' in page
    assert "Best KVD" in page
    assert_same_run(unbroken, train("tiny", real, tmp_path, *SMALL))


def test_best_follows_the_score_and_is_kept(scored, tmp_path, monkeypatch):
    """The loss falls to the end, while the samples are made to look best at step 2."""
    distances, penalties = validation.distances, iter([9e9, 1e9, 3e9, 2e9])
    monkeypatch.setattr(validation, "distances", lambda *sets: distances(*sets) | {"kvd": next(penalties)})
    run = scored(tmp_path)
    assert min(read_rows(run / "held_out.jsonl"), key=lambda row: row["loss"])["step"] != 2
    assert (RunRef(run / "best").checkpoint().step, RunFolder(run).steps()) == (2, [2, 6])


def test_stops_between_and_during_scores_change_nothing(scored, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        step = trainer.train_step
        patch.setattr(trainer, "train_step", lambda *a, **k: (a[1].step == 3 and stop()) or step(*a, **k))
        with pytest.raises(Stopped, match="step 3"):
            scored(tmp_path)
    with monkeypatch.context() as patch:
        denoise = RunSampler.rounds
        patch.setattr(RunSampler, "rounds", lambda *given, **named: stop() or denoise(*given, **named))
        with pytest.raises(Stopped, match="step 4"):
            scored(tmp_path)
    assert [row["step"] for row in scores(tmp_path)] == [0, 2]
    scored(tmp_path)
    assert scores(tmp_path) == scores(unbroken)
    assert [row.get("kvd") for row in metrics(tmp_path)] == [row.get("kvd") for row in metrics(unbroken)]
    assert RunFolder(tmp_path).best() == RunFolder(unbroken).best()

    scored(tmp_path, "validation.score.count=2")
    assert [(row["step"], row["generated"]) for row in scores(tmp_path)] == [(6, 2)]
    assert list(read_rows(tmp_path / "scores-until-6.jsonl")) == scores(unbroken)


def stop():
    signal.raise_signal(signal.SIGTERM)


def test_a_later_failure_loses_only_that_score(scored, tmp_path, monkeypatch, caplog):
    features = Detector.features

    def failing(self, clips):
        if (tmp_path / "metrics.jsonl").exists() and len(metrics(tmp_path)) == 4:
            raise MemoryError("no room")
        return features(self, clips)

    monkeypatch.setattr(Detector, "features", failing)
    assert [row["step"] for row in scores(scored(tmp_path, "validation.score.every=4"))] == [0, 6]
    assert "Scoring at step 4 failed" in caplog.text


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("validation.score=false", "needs that figure"),
        ("validation.score.every=3", "multiple of validation.every"),
        ("validation.score.frames=9", "The model makes 8 frames"),
        ("validation.score.features=nothing.pt", "validation.score.features: nothing.pt does not exist"),
    ],
)
def test_mistakes_are_refused_before_the_run_starts(key, message, scored, tmp_path):
    with pytest.raises(ReeltrainError, match=message):
        scored(tmp_path / "run", key)
    assert not (tmp_path / "run").exists()


def test_true_turns_it_on():
    assert reeltrain.Recipe.load(None, ["validation.score=true"]).validation.score.count == 32
