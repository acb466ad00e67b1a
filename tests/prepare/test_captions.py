"""Captioners, from a server and from the hub, and the whole way to a LoRA."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from reeltrain.prepare.captioners import CPU_MODEL
from reeltrain.prepare.instructions import tidied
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
    ],
)
def test_answers_become_prompts(answer, cut_off, caption):
    assert tidied(answer, cut_off=cut_off) == caption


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
