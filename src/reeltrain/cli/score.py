"""`score`."""

import json
import logging
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from reeltrain.cli.arguments import EmaOption, Overrides
from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of

logger = logging.getLogger(__name__)

_READER_KEYS = ("data.layout", "data.root", "data.columns", "data.encoding", "data.filter")
_NEAREST_SHOWN = 5


def score(
    generated: Annotated[
        Path, Argument(help="A folder or manifest of videos; or a run, a checkpoint or a model folder.")
    ],
    real: Annotated[str, Argument(help="The real clips: a folder, a manifest or shards; as a path or a URL.")],
    overrides: Overrides = None,
    features: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="The detector: an I3D file, to compare with papers, or a V-JEPA 2 or DINOv2 model. The default is "
            "V-JEPA 2; facebook/dinov2-small is quick on a CPU.",
        ),
    ] = None,
    preset: Annotated[Literal["latte", "stylegan-v"] | None, Option(help="A paper's fvd2048_16f protocol.")] = None,
    count: Annotated[
        int | None,
        Option(
            min=2, max=100_000, help="The most clips of each side. A model makes one for each real clip, up to 2,048."
        ),
    ] = None,
    frames: Annotated[int | None, Option(min=2, max=1024, help="Frames of each clip; by default 16.")] = None,
    size: Annotated[
        int | None, Option(min=16, max=2048, help="The side of the central square; by default that of the real clips.")
    ] = None,
    fps: Annotated[float | None, Option(min=0.1, max=1000, help="Read both sides at this rate.")] = None,
    real_stride: Annotated[int | None, Option(min=1, max=1000, help="Take every n-th frame of the real clips.")] = None,
    seed: Annotated[int, Option(min=0, max=2**62, help="Decides which clips are taken, and a model's noise.")] = 0,
    training: Annotated[
        str | None, Option(help="Where to look for each sample's nearest clip; by default the run's data, or REAL.")
    ] = None,
    nearest: Annotated[bool, Option(help="Look for each sample's nearest training clip.")] = True,
    out: Annotated[Path | None, Option(help="Keep a model's videos in this folder. The same command resumes.")] = None,
    ema: EmaOption = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:1, ...")] = "auto",
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure FVD and KVD against real clips, and find copies of training clips."""
    from reeltrain.core.mistakes import validated
    from reeltrain.data.config import DatasetConfig
    from reeltrain.runs.ref import RunRef

    if not RunRef(generated).exists:
        raise ReeltrainError(f"GENERATED: {generated} does not exist. Check the path.")
    for name, path in {"REAL": real, "--training": training}.items():
        if path and not validated(DatasetConfig, {"path": path}, "data.").is_there:
            raise ReeltrainError(f"{name}: {path} does not exist. Check the path.")
    searched = DatasetConfig(path=training).path
    if fps and (real_stride or preset):
        raise ReeltrainError(f"--fps and {'--real-stride' if real_stride else '--preset'} both set the rate. Keep one.")
    if training and not nearest:
        raise ReeltrainError("--training has no effect with --no-nearest. Remove one of them.")

    from reeltrain.recipe.overwriting import Input, dataset_inputs, named_inputs, require_apart_from_data
    from reeltrain.recipe.parsing import parse_override
    from reeltrain.recipe.trees import merge
    from reeltrain.sampling.metrics.clips import PRESETS, Protocol
    from reeltrain.sampling.metrics.command import Comparison
    from reeltrain.sampling.metrics.generating import is_model, with_min_frames
    from reeltrain.sampling.pipeline import open_for_sampling

    given: dict[str, Any] = {"count": count, "frames": frames, "size": size, "fps": fps, "real_stride": real_stride}
    protocol = PRESETS[preset] if preset else Protocol()
    protocol = replace(protocol, seed=seed, **{key: value for key, value in given.items() if value is not None})
    for_model = [text for text in overrides or () if not text.startswith(_READER_KEYS)]
    reading = merge(*(parse_override(text) for text in overrides or () if text not in for_model))
    where = validated(DatasetConfig, reading.get("data", {}) | {"path": real}, "data.")
    if isinstance(where.path, Path) and is_model(where.path):
        raise ReeltrainError(f"REAL: {real} is a run or a model. Name that first, and then the real clips.")
    if any(text.startswith("train.device") for text in for_model):
        raise ReeltrainError("train.device has no effect on `score`. Use --device.")
    comparison = Comparison(where, protocol, preset, features, searched, nearest, device)
    if is_model(generated):
        model = open_for_sampling(generated, ema, None, for_model)
        if out:
            named = [Input("the model", generated), *named_inputs(searched, "--training")]
            require_apart_from_data("--out", out, chain(named, dataset_inputs("data.path", where), model.inputs()))
        if not any(text.startswith("sampling.frames") for text in for_model):
            model = with_min_frames(model, protocol.frames)
        result = comparison.of_model(model, str(generated), ema, out)
    elif unused := [*for_model, *["--out"] * bool(out), *["--ema"] * (ema is not None)]:
        raise ReeltrainError(f"{unused[0]} is for scoring a run, and {generated} is not one. Remove it.")
    else:
        result = comparison.of_folder(generated)
    if result is None:
        return
    for warning in result["warnings"]:
        logger.warning("%s", warning)
    print(json.dumps(result) if as_json else printable("\n".join(_lines(result))))


def _lines(result: dict[str, Any]) -> list[str]:
    from reeltrain.sampling.metrics.scoring import with_error

    protocol, features = result["protocol"], result["features"]
    rate = f"at {protocol['fps']:g} fps" if protocol["fps"] else f"real ones at stride {protocol['real_stride']}"
    lines = [
        f"KVD {with_error(result['kvd'], result['kvd_error'])}",
        f"FVD {with_error(result['fvd'], result['fvd_error'])}{' (too few clips)' * result['too_few_for_fvd']}",
        f"{result['generated']['clips']:,} generated and {result['real']['clips']:,} real clips of "
        f"{protocol['frames']} x {protocol['size']} x {protocol['size']}, {rate}",
        f"Detector: {features['name']} ({features['digest'][:12]})",
    ]
    if rows := result.get("nearest"):
        lines.append(
            f"Likely copies of the {count_of(result['training']['clips'], 'clip')} of {result['training']['path']}: "
            f"{result['copies']:,}. The nearest:"
        )
        lines += [
            f"  {row['distance']:8.3g}  {Path(row['sample']).name} ~ {row['clip']}{'  (copy)' * row['copy']}"
            for row in rows[:_NEAREST_SHOWN]
        ]
    return lines
