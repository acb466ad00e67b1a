"""Captioners, from a server and from the hub, and the whole way to a LoRA."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from reeltrain.prepare.answers import tidied
from reeltrain.prepare.captioners import CPU_MODEL
from tests.prepare.reels import decode, scene, write
from tests.support.runs import QUICK


def pictures(request):
    urls = [part["image_url"]["url"] for part in request["messages"][0]["content"] if part["type"] == "image_url"]
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def photos(dataset, count):
    for seed in range(count):
        Image.fromarray(scene(seed, 1, (64, 48))[0]).save(dataset.raw / f"{chr(97 + seed)}.png")


def test_a_server_sees_each_shots_own_frames_and_existing_captions_stay(dataset, reel, server, monkeypatch):
    monkeypatch.setenv("REELTRAIN_CAPTIONER_KEY", "secret")
    write(dataset.raw / "told.mp4", scene(9, 30))
    (dataset.raw / "told.txt").write_text("my [trigger] at home")
    source = decode(reel, size=(160, 90))[:, 12:78].astype(int)

    def frames_seen(number, request):
        found = [int(np.abs(source - picture).mean(axis=(1, 2, 3)).argmin()) for picture in pictures(request)]
        return f"The video shows {len(found)} frames\nfrom {found[0]} to {found[-1]}."

    server.answer = frames_seen
    rows = dataset.prepare(*server.flags, "--trigger", "ohwx", "--instruction", "character")
    assert [(row["caption"], row["caption_by"]) for row in rows if not row["left_out"]] == [
        ("ohwx, 8 frames from 1 to 28.", "model-labelled (served)"),
        ("ohwx, 8 frames from 41 to 68.", "model-labelled (served)"),
        ("my ohwx at home", "file"),
    ]
    request = server.requests[0]
    assert (request["path"], request["model"], request["key"]) == ("/v1/chat/completions", "served", "Bearer secret")
    assert 'Call the main character "ohwx"' in request["messages"][0]["content"][-1]["text"]
    assert not [file for file in dataset.path.rglob("*.*") if file.is_file() and b"secret" in file.read_bytes()]
    assert dataset.prepare(*server.flags, "--instruction", "Say what moves.") == rows
    assert "--recaption" in dataset.err
    assert len(server.requests) == 2


def test_a_failure_costs_one_caption_is_named_and_is_made_up_for(dataset, server):
    photos(dataset, 5)
    answers = {1: (400, {"error": "too spicy"}), 2: (200, {"choices": []}), 3: " ", 4: (429, {})}
    server.answer = lambda number, request: answers.get(number, f"Caption {number}.")
    rows = dataset.prepare(*server.flags)
    bare = [row["path"].rpartition("/")[2] for row in rows if not row["caption"]]
    assert len(bare) == 3
    assert all(f"{name}: " in dataset.err for name in bare)
    assert "too spicy" in dataset.err
    assert all(row["caption"] for row in dataset.prepare(*server.flags))
    assert len(server.requests) == 9


def test_a_trigger_word_that_a_model_capitalises_is_spelled_as_given(dataset, server):
    photos(dataset, 1)
    server.answer = lambda number, request: "Ohwx waves at OHWXIA."
    assert dataset.prepare(*server.flags, "--trigger", "ohwx")[0]["caption"] == "ohwx waves at OHWXIA."


def test_a_server_that_refuses_everything_is_given_up_and_the_shots_are_kept(dataset, server):
    photos(dataset, 16)
    server.answer = lambda number, request: (401, {})
    assert len(dataset.prepare(*server.flags, code=1)) == 16
    assert "REELTRAIN_CAPTIONER_KEY" in dataset.err
    assert len(server.requests) <= 10
    assert (dataset.path / "shots.html").exists()


def test_a_caption_that_is_typed_while_the_captioner_works_wins(dataset, server):
    photos(dataset, 1)

    def type_meanwhile(number, request):
        dataset.save([dataset.rows[0] | {"caption": "mine"}])
        return "The model's."

    server.answer = type_meanwhile
    assert [(row["caption"], row["caption_by"]) for row in dataset.prepare(*server.flags)] == [("mine", "user")]


@pytest.mark.parametrize(
    ("answer", "cut_off", "caption"),
    [
        ("<think>Hm.</think>\n**Caption:** A cat. It sits", False, "A cat. It sits"),
        ("The video shows a cat. It sits on", True, "A cat."),
        ("ohwx walks on", True, "ohwx walks on"),
        ("<|begin_of_box|>A cat. It sits.<|end_of_box|>", False, "A cat. It sits."),
        ("Frame one has a cat.</think><answer>A cat.</answer><|im_end|>", False, "A cat."),
        ("<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>A cat.<|return|>", False, "A cat."),
        ('Sure! Here\'s a caption for the video:\n\n"A cat."\n\nLet me know if you need more!', False, "A cat."),
        ('```json\n{"caption": "A cat."}\n```', False, "A cat."),
        ("### Caption\nThese frames show a cat.", False, "A cat."),
        (
            'A sign says "I\'m sorry". Here is a cat: it sits.',
            False,
            'A sign says "I\'m sorry". Here is a cat: it sits.',
        ),
    ],
)
def test_answers_become_prompts(answer, cut_off, caption):
    assert tidied(answer, cut_off=cut_off) == caption


def reply(content, ending="stop", **others):
    return 200, {"choices": [{"message": {"content": content, **others}, "finish_reason": ending}]}


@pytest.mark.parametrize(
    ("answer", "caption", "cause"),
    [
        (reply([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A cat."}]), "A cat.", ""),
        (reply("I\u2019m sorry, but I can't help with that."), "", "refused"),
        (reply("Unfortunately, I am unable to view videos."), "", "refused"),
        (reply(None, refusal="No."), "", "refused"),
        (reply("A woman is. She", "content_filter"), "", "content filter"),
        (reply("<think>The user wants a caption. It seems to", "length"), "", "reasoning"),
        (reply("Okay, the user wants a caption. It seems to", "length"), "", "reasoning"),
        (reply(None, "length", reasoning_content="Hm."), "", "cut off"),
    ],
)
def test_a_servers_answer_gives_a_clean_caption_or_a_named_failure(dataset, server, answer, caption, cause):
    photos(dataset, 1)
    server.answer = lambda number, request: answer
    assert dataset.prepare(*server.flags, code=int(not caption))[0]["caption"] == caption
    assert cause in dataset.err


@pytest.mark.parametrize(("code", "remedy"), [(400, "--captioner-frames"), (402, "credit"), (500, "answered 500")])
def test_a_lasting_error_ends_the_attempt(dataset, server, code, remedy):
    photos(dataset, 16)
    server.answer = lambda number, request: (code, {})
    dataset.prepare(*server.flags, code=1)
    assert remedy in dataset.err
    assert len({str(request) for request in server.requests}) <= 10


def test_a_rate_limit_is_waited_out_and_filtered_clips_do_not_end_the_attempt(dataset, server):
    photos(dataset, 1)
    server.answer = lambda number, request: (429, {}) if number < 7 else "A cat."
    assert dataset.prepare(*server.flags)[0]["caption"] == "A cat."
    photos(dataset, 13)
    server.answer = lambda number, request: (400, {"code": "content_policy_violation"}) if number < 19 else "A dog."
    assert [row["caption"] for row in dataset.prepare(*server.flags)].count("A dog.") == 1


def test_the_times_that_a_captioner_is_told_are_those_of_its_frames(dataset, server):
    times = np.concatenate([np.arange(20) / 10, 2 + np.arange(40) / 40])
    frames = scene(1, 120, (64, 48))[(times * 40).round().astype(int)]
    source = decode(write(dataset.raw / "a.mp4", frames, 40, times=times), size=(64, 48)).astype(int)
    dataset.prepare(*server.flags)
    [request] = server.requests
    seen = [np.abs(source - picture).mean(axis=(1, 2, 3)).argmin() for picture in pictures(request)]
    told = [float(part["text"][1:4]) for part in request["messages"][0]["content"][:-1:2]]
    assert told == pytest.approx(times[seen], abs=0.08)
    assert np.diff(told) == pytest.approx(3 / 8, abs=0.15)


def test_a_model_that_sees_no_pictures_is_refused_and_the_shots_are_kept(dataset, reel, wan):
    assert len(dataset.prepare("--captioner", wan / "text_encoder", code=1)) == 3
    assert "a chat model that sees pictures" in dataset.err


def save_qwen(folder):
    """The default captioner's architecture and processor, small and random."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<end>"]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*special, *"abcdefghijk"])}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = (
        "{% for part in messages[0].content %}"
        "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    )
    PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=special).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor", "patch_size": 16}'
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"vocab_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "deepstack_visual_indexes": [0]}
    tokens = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    torch.manual_seed(0)
    config = Qwen3VLConfig(text_config=sizes | text | {"rope_parameters": rope}, vision_config=sizes | vision, **tokens)
    model = Qwen3VLForConditionalGeneration(config)
    model.generation_config.suppress_tokens = list(range(5))
    model.save_pretrained(folder)
    return folder


def test_the_default_captioners_architecture_runs_without_torchvision(dataset, tmp_path):
    write(dataset.raw / "clip.mp4", scene(1, 30))
    (row,) = dataset.prepare("--captioner", save_qwen(tmp_path / "qwen"))
    assert len(row["caption"].split()) == 200


@pytest.mark.slow
def test_two_commands_lead_from_raw_footage_to_a_file_for_comfyui(dataset, wan, command, tmp_path):
    ball = np.full((30, 90, 160, 3), 235, np.uint8)
    rows, columns = np.mgrid[:90, :160]
    for number, frame in enumerate(ball):
        frame[np.hypot(rows - 45, columns - 50 - 2 * number) < 30] = 220, 20, 20
    write(dataset.raw / "footage.mp4", np.pad(np.concatenate([scene(1, 8), ball]), ((0, 0), (16, 16), (0, 0), (0, 0))))
    assert command("prepare", dataset.raw, "--out", dataset.path, "--trigger", "ohwx")[0] == 0
    short, kept = dataset.rows
    assert (short["left_out"], kept["crop_top"], kept["caption_by"]) == (
        "too short",
        "16",
        f"model-labelled ({CPU_MODEL})",
    )
    assert kept["caption"].startswith("ohwx")
    assert "red" in kept["caption"].lower()
    run = tmp_path / "run"
    assert (
        command(
            "train", "--model", wan, "--data", dataset.path, "--out", run, *QUICK, "train.steps=1", "data.resolution=32"
        )[0]
        == 0
    )
    assert kept["caption"][:20] in (run / "items.jsonl").read_text()
    with safe_open(run / "loras/step-1.safetensors", "pt") as lora:
        assert all(name.startswith("diffusion_model.") for name in lora.keys())  # noqa: SIM118
        assert any(lora.get_tensor(name).any() for name in lora.keys() if "lora_B" in name or "lora_up" in name)  # noqa: SIM118
