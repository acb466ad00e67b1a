"""Uploads with the Hub's real client, to a stand-in."""

import shlex
import threading
import traceback
from dataclasses import replace

import huggingface_hub.constants
import pytest
import yaml

from reeltrain import Recipe, ReeltrainError
from reeltrain.recipe.trees import merge
from reeltrain.results.export.hub import model_card
from reeltrain.results.trained import TrainedModel
from tests.export.hub_stand_in import TOKEN, Hub, Repo
from tests.support.models import save_wan
from tests.support.runs import metrics, settings, train


def only_on_loopback(request):
    if request.url.host != "127.0.0.1":
        pytest.fail(f"{request.url} is not the stand-in's")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The client read its environment when it was imported.
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setitem(huggingface_hub.get_session().event_hooks, "request", [only_on_loopback])
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for variable in ("HF_OIDC_RESOURCE", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def card_of(repo):
    _, metadata, text = repo.files["README.md"].decode().split("---\n", 2)
    return yaml.safe_load(metadata), text


def follow_the_card(repo, command, base, monkeypatch, folder):
    """Download the files as a stranger would, and run the card's command on them."""
    [line] = [line for line in card_of(repo)[1].splitlines() if line.startswith("reeltrain sample")]
    arguments = shlex.split(line.replace("PATH/TO", base.parent.as_posix()))[1:]
    for name, content in repo.files.items():
        (file := folder / arguments[1] / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    monkeypatch.chdir(folder)
    code, _, errors = command(*arguments, "--steps", "1")
    assert code == 0, errors
    assert (folder / "sample.mp4").stat().st_size


def test_a_lora_goes_up_privately_with_a_card_that_works(hub, wan, clips, tmp_path, command, monkeypatch):
    monkeypatch.chdir(wan.parent.parent)
    like_a_hub_id = f"{wan.parent.name}/{wan.name}"
    run = train(like_a_hub_id, clips, tmp_path / "run", "hub.repo=cat", "lora.rank=4", "data.held_out=0.2")
    repo = hub.repos["alice/cat"]
    assert (repo.private, repo.commits) == (True, 1)
    assert set(repo.files) == {"README.md", "reeltrain.json", "pytorch_lora_weights.safetensors"}
    for name in ("README.md", "pytorch_lora_weights.safetensors"):
        assert repo.files[name] == (run / "final" / name).read_bytes()
    metadata, text = card_of(repo)
    assert metadata == {"pipeline_tag": "text-to-video", "tags": ["reeltrain", "wan", "lora"]}
    assert "| LoRA rank | 4 |" in text
    assert "at step 4 |" in text
    for private in (wan.parent.name, clips.name, "red square", TOKEN):
        assert not [name for name, content in repo.files.items() if private.encode() in content]
    follow_the_card(repo, command, wan, monkeypatch, tmp_path)

    model = TrainedModel.open(run)
    on_the_hub = Recipe.from_dict(merge(model.recipe.to_dict(), {"model": {"name": "someone/wan"}}))
    card = model_card(replace(model, recipe=on_the_hub), run, "alice/cat")
    assert "base_model: someone/wan\nbase_model_relation: adapter" in card
    assert "model.name" not in card


def test_a_full_model_goes_public_when_asked(hub, wan, clips, tmp_path, command, monkeypatch):
    run = train(wan, clips, tmp_path / "run", "hub.repo=studio/cat", "hub.private=false", "lora.rank=0")
    repo = hub.repos["studio/cat"]
    assert not repo.private
    assert set(repo.files) == set(files_in(run / "final"))
    assert card_of(repo)[0]["library_name"] == "diffusers"
    assert not [name for name, content in repo.files.items() if wan.parent.name.encode() in content]
    follow_the_card(repo, command, wan, monkeypatch, tmp_path)


def test_both_experts_go_up_once_as_a_pair(hub, clips, tmp_path, command, monkeypatch):
    base = save_wan(tmp_path / "base", two_experts=True)
    run = train(base, clips, tmp_path / "run", "hub.repo=cat", "model.expert=both", "data.held_out=0.2")
    repo = hub.repos["alice/cat"]
    assert repo.commits == 1
    assert set(repo.files) == {"README.md", "reeltrain.json", "high_noise.safetensors", "low_noise.safetensors"}
    assert "Held-out loss, low-noise expert" in card_of(repo)[1]
    assert b"<h1>run</h1>" in (run / "report.html").read_bytes()
    follow_the_card(repo, command, base, monkeypatch, tmp_path)


def test_nothing_is_sent_until_asked_and_a_failed_upload_can_be_repeated(hub, wan, clips, tmp_path, command):
    run = train(wan, clips, tmp_path / "run")
    assert hub.requests == []
    trained, arguments = metrics(run), ["train", *settings(wan, clips, run, "hub.repo=cat")]

    hub.refuses_commits = True
    code, *output = command(*arguments)
    assert code == 1
    assert "Bearer <token> is full" in " ".join(output[1].split())
    assert "retries the upload" in " ".join(output[1].split())
    assert not [content for content in (*files_in(run).values(), str(output).encode()) if TOKEN.encode() in content]

    hub.refuses_commits = False
    assert command(*arguments)[0] == 0
    assert hub.repos["alice/cat"].commits == 1
    assert metrics(run) == trained


@pytest.mark.parametrize(
    ("token", "role", "setting", "message"),
    [
        ("", "write", "hub.repo=cat", "no login.*hf auth login"),
        ("an-expired-token", "write", "hub.repo=cat", "(?s)Cannot check the login.*hf auth login"),
        (TOKEN, "read", "hub.repo=cat", "may only read"),
        (TOKEN, "write", "hub.repo=bob/cat", "Name a repository under alice or studio"),
        (TOKEN, "write", "hub.repo=open", "exists and is public. Set hub.private=false"),
        (TOKEN, "write", "hub.private=false", "no effect without hub.repo"),
    ],
)
def test_what_would_fail_at_the_end_is_refused_at_the_start(
    hub, clips, tmp_path, monkeypatch, token, role, setting, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.role, hub.repos = role, {"alice/open": Repo(private=False)}
    with pytest.raises(ReeltrainError, match=message) as refusal:
        train(tmp_path / "no-model", clips, tmp_path / "run", setting)
    assert not token or token not in "".join(traceback.format_exception(refusal.value))
    assert not (tmp_path / "run").exists()
    assert list(hub.repos) == ["alice/open"]


@pytest.mark.parametrize("setting", [f"hub.token={TOKEN}", "hub.repo=a/b/c"])
def test_a_recipe_takes_no_token_and_no_bad_name(setting):
    with pytest.raises(ReeltrainError, match=setting.partition("=")[0]) as refusal:
        Recipe.load(None, [setting])
    assert TOKEN not in str(refusal.value)


def test_a_mirror_on_the_hub_is_private_and_a_new_machine_goes_on_from_it(hub, wan, clips, tmp_path, command):
    keys = ["lora.rank=2", "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.mirror=hf://alice/cat/run"]
    first = train(wan, clips, tmp_path / "first/run", *keys, "train.steps=1")
    repo = hub.repos["alice/cat"]
    assert repo.private
    assert repo.commits < len(repo.files)
    second = train(wan, clips, tmp_path / "second/run", *keys, "train.steps=2")
    assert metrics(second)[0] == metrics(first)[0]
    assert [name for name in repo.files if name.endswith("index.json")] == ["run/checkpoints/step-00000002/index.json"]
    assert repo.files["run/loras/step-2.safetensors"] == (second / "loras/step-2.safetensors").read_bytes()
    assert command("export", "hf://alice/cat/run", "--out", tmp_path / "cat.safetensors")[0] == 0

    repo.private = False
    code, _, errors = command("train", second, "train.steps=3")
    assert (code, "hf://alice/cat/run is public" in errors) == (1, True)
