import pytest

from reeltrain import Recipe, ReeltrainError
from reeltrain.core.mistakes import fields_of, section_in
from reeltrain.recipe.resolve import resolve


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    return Recipe.load(tmp_path / "recipe.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_are_read_strictly_and_text_stays_text(tmp_path, encoding):
    text = "optimizer:\r\n  lr: 1e-4\r\ndata:\r\n  flip: False\r\n  trigger: 007\r\n"
    text += "lora:\r\nvalidation.prompts: [no, 1.10, café]\r\n"
    recipe = load(tmp_path, text, "train.compile=False", "sampling.negative_prompt=blurry: yes, #1", encoding=encoding)
    assert (recipe.optimizer.lr, recipe.data.flip, recipe.train.compile, recipe.data.trigger) == (
        1e-4,
        False,
        False,
        "007",
    )
    assert [entry.prompt for entry in recipe.validation.prompts] == ["no", "1.10", "café"]
    assert recipe.sampling.negative_prompt == "blurry: yes, #1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stepz: 1}", r"train.stepz is not a recipe key. Did you mean train.steps\?"),
        ("train: {lr: 1}", r"Did you mean optimizer.lr\?"),
        ("batch_size: 2", r"Did you mean train.batch_size\?"),
        ("optimiser: {lr: 1}", r"Did you mean optimizer.lr\?"),
        ("train: {learning_rate: 1}", r"Did you mean optimizer.lr\?"),
        ("sampling: {cfg: 5}", r"Did you mean sampling.guidance\?"),
        ("lora: {dim: 8}", r"Did you mean lora.rank\?"),
        ("train: {warmup: 8}", r"Did you mean optimizer.warmup_steps\?"),
        ("train: {blocks_to_swap: 8}", r"Did you mean train.swap_blocks\?"),
        ("train_steps: 8", r"Did you mean train.steps\?"),
        ("lora: {dropout: 0.1}", r"recipe key. lora takes: kind, rank, alpha"),
        ("train: {resume: true}", r"recipe key. train takes: steps"),
        ("data: {max_frames: 81}", r"recipe key. data takes: "),
        ("gpus: 2", r"recipe key. A recipe takes: .* model, data"),
        ("model: tiny", "model is a section.*model.name"),
        ("train: {steps: 0}", "train.steps cannot be '0'"),
        ("train: {steps: true}", "train.steps cannot be"),
        ("train: {steps: 1.5}", "train.steps cannot be"),
        ("optimizer: {lr: nan}", "optimizer.lr cannot be"),
        ("train: {precision: fp8}", "'auto', 'fp32', 'bf16' or 'fp16'"),
        ("train: {steps: 1}\ntrain: {seed: 2}", "line 2, sets train a second time"),
        ("train:\n\tsteps: 1", "line 2 is not valid YAML"),
        ("- a", "is not a recipe"),
        ("version: 2", "Upgrade reeltrain"),
        ("a: " + "[" * 5000, "nested over 16 deep"),
        ("a: &a [*a]", "nested over 16 deep"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_name_the_key_and_the_remedy(tmp_path, text, message):
    with pytest.raises(ReeltrainError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.prediction=noise", "cannot work with objective.kind=flow"),
        ("objective.kind=ddpm objective.shift=3", "objective.shift has no effect"),
        ("objective.kind=ddpm objective.weighting=bell", "flow only"),
        ("objective.kind=ddpm objective.learned_variance=true", "needs 32 output channels"),
        ("objective.logit_mean=1", "objective.logit_mean has no effect"),
        ("optimizer.cycles=2", "optimizer.cycles has no effect"),
        ("lora.rank=0 lora.alpha=4", "lora.rank is 0"),
        ("model.from_scratch=true lora.rank=4", "starts from random weights"),
        ("data.fps=8 data.stride=2", "both set the frame rate"),
        ("ema.start_step=5", "ema.decay is 0"),
        ("conditioning.label=true", "cannot take it"),
        ("model.expert=low", "has one"),
        ("model.config.num_layer=1", "Did you mean num_layers"),
        ("model.vae=pixels", "model.vae gives 3 channels"),
    ],
)
def test_a_key_that_could_not_work_is_refused(wan, overrides, message):
    with pytest.raises(ReeltrainError, match=message):
        resolve(Recipe.load(None, [f"model.name={wan}", *overrides.split()]))


def test_defaults_come_from_the_model_and_give_way_to_the_user(wan):
    recipe = Recipe(model={"name": str(wan)})
    plain = resolve(recipe).recipe
    assert (plain.lora.rank, plain.lora.alpha, plain.data.fps, plain.data.max_pixels) == (32, 32, 16, 480 * 832)
    recipe.lora.rank, recipe.data.stride, recipe.data.resolution, recipe.train.epochs = 0, 2, 960, 3
    changed = resolve(recipe).recipe
    assert (changed.optimizer.lr, changed.data.fps, changed.data.max_pixels, changed.train.steps) == (
        1e-5,
        None,
        None,
        None,
    )


def test_a_resolved_recipe_reads_back_unchanged(wan, tmp_path):
    overrides = [f"model.name={wan}", 'validation.prompts=["null", "a: b", " 1 ", ""]', "data.resolutions={64: 1.5}"]
    recipe = resolve(Recipe.load(None, overrides)).recipe
    assert resolve(load(tmp_path, recipe.to_yaml())).recipe.to_dict() == recipe.to_dict()


def test_every_key_is_described():
    assert [key for key, field in fields_of(Recipe) if not field.description and not section_in(field.annotation)] == []
