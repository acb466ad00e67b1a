"""A trace that skips repeated blocks equals one that runs them all."""

import pytest
import torch

import reeltrain
from benchmarks.planned import write_configs
from reeltrain.core.geometry import Shape
from reeltrain.planning import recorder, tracing
from reeltrain.recipe.resolve import resolve

SLOW = pytest.mark.slow


def traced(keys, monkeypatch, *, skips=True):
    """Returns the trace, and how many operators ran for it."""
    recipe, family = resolve(reeltrain.Recipe.load(None, keys))
    shape = Shape(family.geometry.legal_frames(22), *family.geometry.legal_size(128, 128))
    noted, note = [], recorder.Recorder.note_operator
    with monkeypatch.context() as patch:
        patch.setattr(recorder.Recorder, "note_operator", lambda *call: noted.append(note(*call)))
        if not skips:
            patch.setattr(tracing, "skip_repeats", lambda *_: {})
        found = tracing.trace(recipe, family, tracing.meta_method(recipe, family, torch.bfloat16), shape, "cuda")
    assert found.note is None
    return found, len(noted)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("wan-1.3B", "lora.rank=0"),
        pytest.param("wan-1.3B", "losses.preservation.class_word=man data.trigger=ohwx", marks=SLOW),
        pytest.param("hunyuan-video-1.5", "", marks=SLOW),
    ],
)
def test_skipping_changes_no_figure(model, keys, tmp_path, monkeypatch):
    keys = [f"model.name={write_configs(tmp_path, model)}", "model.config.num_layers=6", *keys.split()]
    (short, few), (whole, many) = traced(keys, monkeypatch), traced(keys, monkeypatch, skips=False)
    assert few < 0.75 * many
    assert list(short.flops) == pytest.approx(list(whole.flops), rel=1e-3)
    for figure in ("kept", "kept_compiled", "output", "self_attention", "attention_flops"):
        assert [getattr(b, figure) for b in short.blocks] == [getattr(b, figure) for b in whole.blocks]
    for figure in ("peak", "peak_compiled", "gradients", "outside", "block"):
        found, expected = ([getattr(phase, figure) or 0 for phase in each.phases] for each in (short, whole))
        # With two passes, gradients wait for the other pass, so the blocks in the middle are not quite equal.
        assert found == pytest.approx(expected, rel=0.1 if "preservation" in str(keys) else 0.01), figure
        assert max(found) == pytest.approx(max(expected), rel=0.03), figure
