"""Post-training as a user meets it: files of prompts, pairs, rewards, and what the result stores."""

import json
import logging
import math
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.diffusion.times import few_step_levels
from reeltrain.families.denoiser import Denoiser
from reeltrain.methods.config import NftConfig
from reeltrain.planning.gpus import find_target
from reeltrain.planning.plan import make_plan
from reeltrain.recipe.post_training import method_notes
from reeltrain.recipe.resolve import resolve
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.metrics.variety import diversity, miniature, motion
from reeltrain.sampling.rewards import Rewards
from reeltrain.sampling.sampler import Video
from reeltrain.training.contract import write_waves
from reeltrain.training.data import read_data
from reeltrain.training.resuming import start_checkpoint
from reeltrain.training.stopping import Stopped
from tests.support.configs import write_wan_configs
from tests.support.models import save_wan, save_wan_i2v
from tests.support.runs import assert_same_run, metrics, settings, shared, train

SMALL = ["lora.rank=2", "data.frames=5", "data.resolution=32", "train.steps=2", "optimizer.lr=1e-2"]
DMD = [*SMALL, "method.kind=dmd", "method.critic_updates=1"]
NFT = [*SMALL, "method.kind=nft", "method.group_size=2", "method.steps=2", "method.noise_levels=1"]
SEEN = []


def scripted(videos, prompts):
    """Records its arguments, and fails at its second call as `scripted.fault` says."""
    SEEN.append((videos, prompts))
    faults = {"raises": lambda: 1 / 0, "nan": lambda: [0, math.nan], "short": lambda: [1], "text": lambda: "no"}
    faults["dict"] = lambda: {0: 0.9, 1: 0.1}
    return faults[scripted.fault]() if scripted.fault and len(SEEN) == 2 else [v.frames.mean() for v in videos]


@pytest.fixture
def reward(monkeypatch):
    SEEN.clear()
    scripted.fault = None
    monkeypatch.setitem(sys.modules, "rewarding", SimpleNamespace(scripted=scripted))
    return "method.reward=rewarding:scripted"


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    (file := tmp_path_factory.mktemp("prompts") / "prompts.txt").write_text("a red cat\n\n# a note\na dog moving up\n")
    return file


@pytest.fixture(scope="module")
def distilled(wan, prompts, tmp_path_factory):
    return train(wan, prompts, tmp_path_factory.mktemp("dmd") / "run", *DMD, "validation.prompts=null")


def frames_of(model, **options):
    return (
        reeltrain.load(model, overrides=["train.precision=fp32"], **options)
        .sample("a cat", seed=1, frames=5, height=32, width=32)
        .frames
    )


def test_a_distilled_lora_samples_as_diffusers_does_with_the_settings_that_export_names(
    wan, distilled, command, tmp_path
):
    from diffusers import FlowMatchLCMScheduler, WanPipeline

    code, _, said = command("export", distilled, "--out", file := tmp_path / "fast.safetensors", "--precision", "fp32")
    assert code == 0
    assert "steps 4, cfg 1, the sampler `lcm`, and the scheduler `simple` at shift 5" in " ".join(said.split())

    class Simple(FlowMatchLCMScheduler):
        def set_timesteps(self, steps, device):
            super().set_timesteps(steps, device, sigmas=[1, 0.75, 0.5, 0.25])

        def step(self, *arguments, **options):
            return super().step(*arguments, generator=generator, **options)

    generator, stock = torch.Generator().manual_seed(1), WanPipeline.from_pretrained(wan, scheduler=Simple(shift=5))
    stock.load_lora_weights(tmp_path, weight_name=file.name)
    size = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 4}
    expected = stock("a cat", guidance_scale=1, generator=generator, **size).frames[0] * 255
    for found in (frames_of(distilled), frames_of(distilled / "final"), frames_of(wan, lora=file)):
        assert np.abs(found - expected).max() <= 1


def test_a_distilled_run_logs_both_losses_and_the_variety_of_its_previews(distilled):
    last = metrics(distilled)[-1]
    assert last["loss"] == pytest.approx(last["loss/dmd"] + last["loss/critic"])
    assert last["measure/motion"] > 0
    assert last["measure/diversity"] > 0
    assert "Diversity" in (distilled / "report.html").read_text()
    assert [json.loads(row)["captions"] for row in RunFolder(distilled).items.read_text().splitlines()] == [
        ["a red cat"],
        ["a dog moving up"],
    ]


def test_a_users_schedule_outranks_a_loras(wan, distilled):
    model = reeltrain.load(wan, lora=RunFolder(distilled).lora_file(2), overrides=["sampling.shift=3"])
    sampling = model._trained.recipe.sampling
    assert (sampling.sigmas, sampling.steps, sampling.guidance) == (None, 4, 1)


def test_the_teacher_has_the_models_guidance_and_negative_prompt(wan, prompts):
    plain, own = (resolve(reeltrain.Recipe.load(None, settings(wan, prompts, "x", *keys))).recipe for keys in ([], DMD))
    assert (own.method.guidance, own.method.negative_prompt) == (
        plain.sampling.guidance,
        plain.sampling.negative_prompt,
    )
    assert own.sampling.sigmas == pytest.approx([1, 0.9375, 0.8333, 0.625], abs=1e-4)


@pytest.mark.parametrize(
    "keys", [[*DMD, "method.critic_updates=5"], [*NFT, "method.reward=motion"]], ids=["dmd", "nft"]
)
def test_plan_counts_the_passes_that_a_step_makes(wan, prompts, tmp_path, keys):
    calls = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: calls.append(torch.is_grad_enabled()) if isinstance(module, Denoiser) else None
    )
    with hook:
        train(wan, prompts, tmp_path / "run", *keys, "train.steps=1")

    def flops(*keys):
        recipe, family = resolve(reeltrain.Recipe.load(None, [f"model.name={wan}", *keys]))
        return make_plan(recipe, family, find_target(recipe, "H100", 1)).estimator.trace.flops.attention

    assert flops(*keys) / flops(*SMALL) == pytest.approx((len(calls) + 2 * sum(calls)) / 3)


@pytest.mark.slow
def test_plan_fits_the_distillation_of_wan_14b_on_a_24_gb_card(command, tmp_path):
    write_wan_configs(tmp_path, "14B")
    code, out, _ = command(
        "plan", f"model.name={tmp_path}", "method.kind=dmd", "model.quantize=fp8", "--device", "4090"
    )
    assert code == 0
    assert "81 x 480 x 832" in out
    assert "It fits" in out
    assert "attention_gradient" not in out


def test_first_frames_come_from_the_file_of_prompts(reward, tmp_path):
    model = save_wan_i2v(tmp_path / "model", "ti2v")
    Image.new("RGB", (50, 100), "red").save(tmp_path / "tall.png")
    (file := tmp_path / "prompts.csv").write_text("prompt,image\na cat,tall.png\na dog,lost.png\n")
    keys = [*NFT, reward, "conditioning.first_frame=true", "data.resolution=96", "train.steps=1"]
    run = train(model, file, tmp_path / "run", *keys)
    [(videos, said)] = SEEN
    assert said == ["a cat", "a cat"]
    assert videos[0].frames.shape == (5, 128, 64, 3)
    assert np.array_equal(videos[0].frames[0], videos[1].frames[0])
    assert not np.array_equal(videos[0].frames[1:], videos[1].frames[1:])
    assert "lost.png" in RunFolder(run).skipped.read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"raised ZeroDivisionError.*test_runs.py, line \d+"),
        ("dict", "gave {0: 0.9"),
        ("nan", "gave NaN"),
        ("short", "gave 1 values for 2"),
        ("text", "gave 'no'"),
    ],
)
def test_a_failing_reward_stops_the_run_with_a_save_and_its_name(wan, prompts, reward, tmp_path, fault, message):
    scripted.fault = fault
    with pytest.raises(ReeltrainError, match=f"reward rewarding:scripted {message}.*\nThe run is saved at step 1"):
        train(wan, prompts, run := tmp_path / "run", *NFT, reward)
    assert RunFolder(run).steps() == [1]
    if fault == "nan":
        assert_same_run(train(wan, prompts, run, *NFT, reward), train(wan, prompts, tmp_path / "whole", *NFT, reward))
        means = [np.mean([video.frames.mean() for video in videos]) for videos, _ in SEEN[-2:]]
        assert metrics(run, "measure/reward/rewarding:scripted") == pytest.approx(means)


def test_a_reward_is_imported_only_from_what_the_user_wrote(wan, prompts, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_reward.py").write_text("def bright(videos, prompts):\n    return [v.frames.mean() for v in videos]")
    keys = [*NFT, "train.steps=1", "method.reward=['my_reward:bright:0.5', motion]"]
    assert command("train", *settings(wan, prompts, "run", *keys))[0] == 0
    del sys.modules["my_reward"]
    code, _, said = command("train", "run", "train.steps=2")
    assert code
    assert "never imported on its word alone" in " ".join(said.split())
    assert command("sample", "run", "--prompt", "a cat", "--steps", "1", "--out", "cat.mp4")[0] == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["method.steps=4"], "method.steps has no effect with method.kind=diffusion.*dmd or nft"),
        (["method.kind=dmd", "method.stesp=4"], "method.steps"),
        (["method.kind=nft"], "needs a reward"),
        (["method.kind=nft", "method.reward=fast"], "module:function"),
        (["method.kind=nft", "method.reward=json:nothing"], "the module json has no nothing"),
        (["method.kind=dmd", "objective.kind=ddpm"], "is for flow models"),
        (["method.kind=dmd", "model.from_scratch=true"], "starts from random weights"),
        (["method.kind=dmd", "objective.offset_noise=0.1"], "objective.offset_noise cannot be combined"),
        (["method.kind=dmd", "validation.score=true"], "holds prompts"),
        (["method.kind=dpo"], "needs clips, and .* holds prompts"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_encoded(wan, prompts, tmp_path, keys, message):
    with pytest.raises(ReeltrainError, match=message):
        train(wan, prompts, tmp_path / "run", f"cache.dir={tmp_path / 'cache'}", *keys)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "prompt,image\na cat,a.png\n", "line 2: This recipe takes no first frame"),
        ("p.jsonl", '{"prompt": "a", "control": "c.mp4"}', "line 1: Training takes the control from a manifest"),
        ("p.txt", "\n", "has no prompts"),
    ],
)
def test_a_wrong_file_of_prompts_is_named(wan, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ReeltrainError, match=f"{name}.*{message}"):
        train(wan, tmp_path / name, tmp_path / "run", *DMD)


def test_check_lists_prompts_and_says_what_training_does_not_use(wan, command, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("a cat --d 7\na dog")
    code, out, _ = command("check", f"model.name={wan}", f"data.path={file}", *DMD, "--json")
    assert (code, len(json.loads(out)["items"])) == (0, 2)
    assert "does not use the seed" in out


def test_a_clip_is_no_pair_with_itself(wan, command, tmp_path):
    for number in range(2):
        write_waves(tmp_path / f"{number}.mp4", (5, 32, 32), number)
    (file := tmp_path / "pairs.csv").write_text("chosen,rejected,prompt\n0.mp4,1.mp4,a cat\n1.mp4,./1.mp4,a dog")
    out = command("check", f"model.name={wan}", f"data.path={file}", *SMALL, "method.kind=dpo", "--json")[1]
    assert [item["captions"] for item in json.loads(out)["items"]] == [["a cat"]]
    assert "its own rejected clip" in out


def test_dpo_takes_pairs_from_two_folders_and_holds_some_out(wan, tmp_path):
    for number in range(3):
        write_waves(tmp_path / "good" / f"{number}.mp4", (5, 32, 32), number)
        (tmp_path / "good" / f"{number}.txt").write_text("a cat")
    for number in range(2):
        write_waves(tmp_path / "bad" / f"{number}.mp4", (5, 32, 32), 5 + number)
    keys = [*SMALL, "method.kind=dpo", "data.held_out=0.5", "train.steps=3", "optimizer.lr=1e-3"]
    with pytest.raises(ReeltrainError, match="no rejected clip"):
        train(wan, tmp_path / "good", tmp_path / "run", *keys)
    run = train(wan, tmp_path / "good", tmp_path / "run", *keys, f"data.rejected_folder={tmp_path / 'bad'}")
    first, *_, last = metrics(run)
    assert (first["loss"], first["measure/accuracy"]) == pytest.approx((math.log(2), 0.5))
    margin = last["measure/chosen_gain"] - last["measure/rejected_gain"]
    assert last["loss"] == pytest.approx(math.log1p(math.exp(-250 * margin)), rel=1e-3)
    assert json.loads(RunFolder(run).held_out.read_text().splitlines()[0])["loss"] == pytest.approx(math.log(2))
    assert "2.mp4" in RunFolder(run).skipped.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dmd", "nft"])
def test_both_experts_resume_exactly(clips, tmp_path, caplog, kind):
    model = save_wan(tmp_path / "pair", two_experts=True)
    own = {"dmd": DMD, "nft": [*NFT, "method.reward=motion"]}[kind]
    keys = [*own, "model.expert=both", "train.steps=3", "checkpoint.every=1"]
    with caplog.at_level(logging.INFO, "reeltrain"):
        whole = train(model, clips, tmp_path / "whole", *keys)
    if kind != "nft":
        assert re.search("high-noise model takes 2 of those steps", caplog.text)

    class Stop(logging.Handler):
        def emit(self, record):
            if "low-noise expert's turn" in record.getMessage():
                raise Stopped("SIGTERM", "between the turns")

    logger = logging.getLogger("reeltrain.training.turns")
    logger.addHandler(stop := Stop())
    with caplog.at_level(logging.INFO, "reeltrain"), pytest.raises(Stopped):
        train(model, clips, tmp_path / "broken", *keys)
    logger.removeHandler(stop)
    broken = train(model, clips, tmp_path / "broken", *keys)
    for expert in ("high", "low"):
        assert_same_run(broken / expert, whole / expert)
    with pytest.raises(ReeltrainError, match="low-noise expert would never run"):
        train(model, clips, tmp_path / "one", *keys, "method.steps=1")


def test_prompts_take_the_models_aspect_whatever_the_size_of_previews(wan, prompts, tmp_path):
    def shapes(model, *keys):
        recipe = reeltrain.Recipe.load(None, settings(model, prompts, "x", *DMD, "data.resolution=64", *keys))
        return [shape[1:] for shape in read_data(*resolve(recipe)).buckets]

    [(height, width)] = shapes(wan)
    assert height < width
    assert shapes(wan, "sampling.height=32") == shapes(wan, "sampling.height=64", "sampling.width=32") == shapes(wan)
    tall = train(wan, prompts, tmp_path / "run", *DMD, "train.steps=1", "lora.rank=0", "data.resolution=[64,32]")
    [(height, width)] = shapes(tall / "final")
    assert height > width


def test_a_distilled_file_brings_its_schedule_wherever_it_is_named(wan, clips, distilled, command, tmp_path):
    def preview(*keys):
        keys = settings(wan, clips, "x", "validation.prompts=[a cat]", *keys)
        data = read_data(*resolve(reeltrain.Recipe.load(None, keys)))
        [request] = data.validation
        return request.steps, len(request.branches), request.recipe.sampling.scheduler, data.recipe.sampling.steps

    assert command("export", distilled, "--format", "original", "--out", file := tmp_path / "x.safetensors")[0] == 0
    assert preview(f"model.loras={distilled}") == preview(f"model.transformer={file}") == (4, 1, "lcm", 4)
    assert preview(f"model.loras={distilled}:-1") == preview() == (20, 2, "auto", 50)
    assert preview(f"validation.loras={distilled}") == (4, 1, "lcm", 50)
    assert preview(f"validation.loras={distilled}", "validation.steps=6", "validation.guidance=2") == (6, 2, "lcm", 50)


def test_a_distilled_lora_is_announced_once(wan, prompts, tmp_path, caplog):
    run = train(wan, prompts, tmp_path / "run", *DMD, "train.steps=1", "data.trigger=blurry")
    with caplog.at_level(logging.INFO, "reeltrain"):
        reeltrain.load(wan, lora=run)
    assert caplog.text.count("The trigger word of") == 1


@pytest.fixture(scope="module")
def subject(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("subject") / "run", *SMALL, "train.steps=1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method.kind=dmd model.loras={subject}", None),
        ("method.kind=dmd method.steps=3 objective.shift=2", None),
        ("method.kind=dmd train.start_from={distilled}", None),
        ("method.kind=dmd lora.init_from={distilled}", None),
        ("method.kind=nft method.reward=motion", None),
        ("validation.loras={distilled}", None),
        ("method.kind=dmd lora.init_from={subject}", "teacher of method.kind=dmd lacks the weights of lora.init_from"),
        ("method.kind=dpo train.start_from={subject}", "lacks the weights of train.start_from"),
        ("method.kind=dmd sampling.guidance=4 sampling.steps=30", "With sampling.guidance and sampling.steps,"),
        ("method.kind=dmd sampling.shift=3", "With sampling.shift,"),
        ("method.kind=nft method.reward=motion method.negative_prompt=blurry", "no effect at method.guidance=1"),
        ("method.kind=dmd data.held_out=0.1", "has no held-out loss"),
        ("model.loras={distilled}", "wears the distillation off"),
        ("method.kind=dpo lora.init_from={distilled}", "wears the distillation off"),
    ],
)
def test_keys_that_work_against_a_method_get_a_warning(wan, subject, distilled, keys, message):
    keys = [f"model.name={wan}", *(key.format(subject=subject, distilled=distilled) for key in keys.split())]
    recipe, family = resolve(reeltrain.Recipe.load(None, keys))
    notes = method_notes(recipe, family, start_checkpoint(recipe))
    assert [message in note for note in notes] == [True] if message else not notes


def test_a_run_gives_those_warnings(wan, prompts, subject, tmp_path, caplog):
    train(wan, prompts, tmp_path / "run", *DMD, "train.steps=1", f"lora.init_from={subject}")
    assert "give a LoRA as model.loras" in caplog.text


def test_a_reward_that_never_varies_gets_a_warning(wan, prompts, reward, tmp_path, caplog):
    keys = ["method.reward=['rewarding:scripted', motion]", "data.frames=1", "method.steps=1", "train.steps=6"]
    train(wan, prompts, tmp_path / "run", *NFT, *keys)
    assert re.findall(r"steps, (.*) has given all videos of a prompt the same", caplog.text) == ["motion"]


@pytest.mark.slow
def test_the_high_noise_expert_has_previews_while_it_is_distilled(prompts, tmp_path):
    keys = [*DMD, "model.expert=both", "validation.prompts=[a cat]", "validation.every=1"]
    run = train(save_wan(tmp_path / "pair", two_experts=True), prompts, tmp_path / "run", *keys)
    for expert in ("high", "low"):
        assert all(metrics(run / expert, "measure/motion"))


@pytest.mark.parametrize(("name", "text"), [("p.txt", "ein Kätzchen"), ("p.csv", "prompt\nein Kätzchen")])
def test_a_file_of_prompts_is_read_in_the_given_encoding(wan, command, tmp_path, name, text):
    (file := tmp_path / name).write_bytes(text.encode("mac_roman"))
    out = command("check", f"model.name={wan}", f"data.path={file}", *DMD, "data.encoding=mac_roman", "--json")[1]
    assert json.loads(out)["items"][0]["captions"] == ["ein Kätzchen"]


@pytest.mark.parametrize("steps", [1, 4, 7])
def test_few_step_levels_are_diffusers_shifted_ones(steps):
    from diffusers import FlowMatchEulerDiscreteScheduler

    stock = FlowMatchEulerDiscreteScheduler(shift=3)
    stock.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1].tolist())
    assert few_step_levels(steps, 3) == pytest.approx(stock.sigmas[:-1].tolist())


def test_motion_is_not_flicker_or_grain_and_diversity_is_within_a_prompt():
    still = np.tile(np.linspace(40, 200, 256, dtype=np.uint8)[None, None, :, None] // 32 * 32, (8, 256, 1, 3))
    moving = np.stack([np.roll(frame, 16 * number, 1) for number, frame in enumerate(still)])
    flickering = still + np.arange(8, dtype=np.uint8)[:, None, None, None] % 2 * 30
    grainy = still + np.random.default_rng(0).integers(0, 20, still.shape, np.uint8)
    found = [motion(miniature(frames)) for frames in (still, flickering, grainy, moving)]
    assert found[:2] == pytest.approx([0, 0], abs=1e-4)
    assert found[3] > 10 * found[2]
    smalls = [miniature(frames) for frames in (still, still + 51, moving)]
    assert diversity(smalls, ["a", "a", "b"]) == pytest.approx(0.2)
    assert diversity(smalls, ["a", "b", "c"]) is None


@pytest.mark.slow
def test_text_match_tells_real_videos_apart():
    import av

    def video(name):
        with av.open(str(shared("clips") / name)) as file:
            return Video(np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)][::8]), 25)

    names, rewards = ["bigbuckbunny", "bikes", "carphone"], Rewards(NftConfig(reward="text_match"), torch.device("cpu"))
    videos = [video(f"{name}.mp4") for name in names]
    for number, name in enumerate(names):
        caption = (shared("clips") / f"{name}.txt").read_text() + " Realistic." * 40 * (number == 0)  # too long for it
        assert np.argmax(rewards.of(videos, caption)) == number
