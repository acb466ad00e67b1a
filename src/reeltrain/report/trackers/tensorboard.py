"""TensorBoard's event files."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from reeltrain.report.previews import as_gif
from reeltrain.report.trackers.tracker import TrackedRun


class TensorBoard:
    def __init__(self, run: TrackedRun, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Runs may share `tracking.dir`. Purging hides the steps that a killed attempt logged after its last save.
        self._writer = SummaryWriter(
            str(folder / f"{run.name}-{run.id[:6]}"), purge_step=run.first_step and run.first_step + 1, flush_secs=10
        )
        self._writer.add_text("recipe", _verbatim(run.recipe.to_yaml()), run.first_step)

    def log_numbers(self, step: int, numbers: Mapping[str, float]) -> None:
        for key, number in numbers.items():
            self._writer.add_scalar(key, number, step)

    def log_sample(self, step: int, key: str, title: str, file: Path) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata

        # TensorBoard has no player: it shows a video as an animated image. torch's add_video would need moviepy.
        image = Summary.Image(encoded_image_string=as_gif(file) if file.suffix == ".mp4" else file.read_bytes())
        value = Summary.Value(tag=key, image=image, metadata=SummaryMetadata(summary_description=_verbatim(title)))
        self._writer._get_file_writer().add_summary(Summary(value=[value]), step)

    def close(self) -> None:
        self._writer.close()


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return textwrap.indent(text, "    ")
