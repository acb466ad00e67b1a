"""Each detector against a plain use of its network, and the field's files."""

import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError
from reeltrain.sampling.metrics.detectors import load_detector, motion_features
from reeltrain.sampling.metrics.i3d import I3D, read_i3d, unit_shapes
from tests.support.clips import pattern
from tests.support.detectors import save_vjepa

BRANCHES = {"b0": "branch_0", "b1a": "branch_1.0", "b1b": "branch_1.1", "b2a": "branch_2.0", "b2b": "branch_2.1"}
BRANCHES |= {"b3b": "branch_3.1", "logits": "conv3d_0c_1x1"}


@pytest.fixture(scope="module")
def layers():
    """Each unit's convolution and batch norm, with random statistics."""
    torch.manual_seed(0)
    units = {}
    for name, (outputs, inputs, side, *_) in unit_shapes().items():
        convolution = nn.Conv3d(inputs, outputs, side, bias=name == "logits")
        convolution.weight.data *= 2.4
        norm = nn.BatchNorm3d(outputs, eps=1e-3).eval()
        for tensor, low, high in ((norm.running_var, 0.003, 0.03), (norm.weight, 0.05, 0.15)):
            tensor.data.uniform_(low, high)
        norm.running_mean.normal_(0, 0.1), norm.bias.data.normal_(0, 0.1)
        units[name] = convolution, None if name == "logits" else norm
    return units


@torch.no_grad()
def plain_i3d(layers, video, epsilon):
    """As DeepMind describes it, with TensorFlow's padding spelled out."""

    def padded(x, kernel, stride):
        cells = [
            max((-(-size // s) - 1) * s + k - size, 0) for size, k, s in zip(x.shape[2:], kernel, stride, strict=True)
        ]
        return functional.pad(x, [side for total in cells[::-1] for side in (total // 2, total - total // 2)])

    def unit(x, name, stride=1):
        convolution, norm = layers[name]
        x = functional.conv3d(padded(x, convolution.kernel_size, [stride] * 3), convolution.weight, stride=stride)
        return functional.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=epsilon).relu()

    def pool(x, kernel, stride):
        return functional.max_pool3d(padded(x, kernel, stride), kernel, stride)

    def mixed(x, *names):
        for name in (f"mixed_{name}" for name in names):
            deep = [unit(unit(x, f"{name}.b{branch}a"), f"{name}.b{branch}b") for branch in (1, 2)]
            x = torch.cat([unit(x, f"{name}.b0"), *deep, unit(pool(x, [3] * 3, [1] * 3), f"{name}.b3b")], 1)
        return x

    x = pool(unit(video, "conv3d_1a_7x7", 2), (1, 3, 3), (1, 2, 2))
    x = pool(unit(unit(x, "conv3d_2b_1x1"), "conv3d_2c_3x3"), (1, 3, 3), (1, 2, 2))
    x = pool(mixed(x, "3b", "3c"), [3] * 3, [2] * 3)
    x = mixed(pool(mixed(x, "4b", "4c", "4d", "4e", "4f"), [2] * 3, [2] * 3), "5b", "5c")
    return layers["logits"][0](functional.avg_pool3d(x, (2, *x.shape[3:]), 1)).mean((2, 3, 4))


def tree(layers, norm_name, renamed):
    root = nn.Module()
    for name, (convolution, norm) in layers.items():
        parent = root
        for part in ".".join(renamed.get(part, part) for part in name.split(".")).split("."):
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.conv3d = convolution
        if norm:
            parent.add_module(norm_name, norm)
    return root


def test_stylegan_vs_torchscript_file(layers, tmp_path):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.script(tree(layers, "batch3d", BRANCHES)).save(tmp_path / "i3d_torchscript.pt")
    clip = pattern(9, 256, 300, 0)
    video = torch.from_numpy(clip[:, :, 22:278]).permute(0, 3, 1, 2).float()
    video = functional.interpolate(video, (224, 224), mode="bilinear").transpose(0, 1)[None] / 127.5 - 1
    found = load_detector(tmp_path / "i3d_torchscript.pt").features(clip[None])
    np.testing.assert_allclose(found, plain_i3d(layers, video, 1e-3), rtol=1e-3, atol=1e-4 * np.abs(found).max())


def test_videogpts_state_dict_has_torchs_epsilon(layers, tmp_path):
    weights = {name[0].upper() + name[1:]: tensor for name, tensor in tree(layers, "bn", {}).state_dict().items()}
    torch.save(weights, tmp_path / "i3d_pretrained_400.pt")
    video = torch.randn(2, 3, 20, 33, 32)
    found, expected = I3D(read_i3d(tmp_path / "i3d_pretrained_400.pt"))(video), plain_i3d(layers, video, 1e-5)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("scripted", [True, False])
def test_a_file_that_would_run_code_is_refused(scripted, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    if scripted:
        with zipfile.ZipFile(tmp_path / "i3d.pt", "w") as archive:
            archive.writestr("i3d/constants.pkl", b"")
            archive.writestr("i3d/data.pkl", pickle.dumps(Payload()))
    else:
        torch.save(Payload(), tmp_path / "i3d.pt")
    with pytest.raises(ReeltrainError, match="could run code"):
        read_i3d(tmp_path / "i3d.pt")
    assert not (tmp_path / "ran").exists()


def test_other_models_are_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ReeltrainError, match=r"other\.pt is not the Kinetics-400 RGB I3D"):
        read_i3d(tmp_path / "other.pt")
    with pytest.raises(ReeltrainError, match="not a detector"):
        load_detector(tmp_path)


@pytest.mark.parametrize("pooler", [True, False])
def test_vjepa_gives_what_its_classifier_reads(pooler, tmp_path):
    from transformers import AutoModel, AutoModelForVideoClassification

    clip = pattern(4, 32, 32, 0)
    stock = (AutoModelForVideoClassification if pooler else AutoModel).from_pretrained(
        save_vjepa(tmp_path, pooler=pooler)
    )
    pixels = (
        torch.tensor((clip / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(0, 3, 1, 2)[None].float()
    )
    stock.classifier = nn.Identity()
    with torch.no_grad():
        expected = stock(pixels).logits if pooler else stock(pixels).last_hidden_state.mean(1)
    expected = (expected - expected.mean()) / expected.std(correction=0)
    np.testing.assert_allclose(load_detector(tmp_path).features(clip[None]), expected, atol=1e-3)


def test_drift_tells_the_direction():
    texture = torch.randn(8, 8, 64, generator=torch.Generator().manual_seed(0))

    def drift(step, axis):
        patches = torch.stack([texture.roll(step * time, axis) for time in range(8)])[None]
        return (motion_features(patches)[0, 64:].view(2, 32).mean(1) / 8).round().tolist()

    assert [drift(1, 0), drift(-1, 0), drift(1, 1), drift(-1, 1)] == [[1, 0], [-1, 0], [0, 1], [0, -1]]
