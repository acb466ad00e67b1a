"""Rules that all four trainers share."""

from reeltrain.errors import ReeltrainError
from reeltrain.migrate.draft import Draft
from reeltrain.migrate.flags import Flag, ruled

BATCH = "Times the process count and the accumulation."
RECOMPUTE = "`all` when on. Otherwise `auto`, which recomputes only what would not fit."


def accumulation_flag(dashes: str = "--", text: str = "A factor of the batch size.") -> Flag:
    return ruled(f"{dashes}gradient_accumulation_steps", int, 1, "train.batch_size", text)


def put_batch(draft: Draft, word: str, sequence: int = 1) -> None:
    """`word` is the flag for the samples in one pass of `sequence` ranks."""
    job, each, accumulation = draft.job, draft[word], draft["gradient_accumulation_steps"]
    if min(each, accumulation) < 1:
        raise ReeltrainError(f"{word} is {each} and gradient_accumulation_steps is {accumulation}. Give 1 or more.")
    if job.ranks is None:
        draft.note(f"The process count is not known, and is taken as {sequence}. If it was higher, give --ranks.")
    job.ranks = ranks = job.ranks or sequence
    if ranks % sequence:
        raise ReeltrainError(f"--sp_size {sequence} does not divide the {ranks} processes. Give the count as --ranks.")
    if job.accumulation not in (None, accumulation):
        draft.note(f"The launcher's accumulation of {job.accumulation} outranks the script's, as in the original.")
    accumulation = job.accumulation or accumulation
    draft.put("train.batch_size", total := each * ranks // sequence * accumulation)
    if total != each:
        groups = "ranks" if sequence == 1 else "groups of ranks"
        factors = f"{each} x {ranks // sequence} x {accumulation} = {total}"
        draft.note(f"train.batch_size counts a whole update. Batch x {groups} x accumulation is {factors}.")


def put_job(draft: Draft) -> None:
    """After the batch and the optimizer."""
    job, ranks = draft.job, draft.job.ranks or 1
    shard = (job.shard_group if job.shard_group and not ranks % job.shard_group else ranks) if job.zero_stage else 1
    optimizer = draft.keys.get("optimizer.name", "adamw")
    if optimizer != "adamw" and (shard > 1 or job.offloads_optimizer):
        draft.note(f"Sharding and offloading are left out, since they work with adamw and not with {optimizer}.")
    elif job.zero_stage or job.offloads_optimizer:
        draft.put("parallel.shard", shard)
        draft.put("parallel.keep_gathered", shard > 1 and job.zero_stage < 3)
        draft.put("parallel.offload_optimizer", job.offloads_optimizer)
    if job.clip_norm:
        if draft.keys.get("optimizer.clip_norm") != job.clip_norm:
            draft.note(f"Gradients are clipped at DeepSpeed's {job.clip_norm}, which outranked the script's setting.")
        draft.put("optimizer.clip_norm", job.clip_norm)
    draft.put("train.compile", job.compiles or None)
    draft.put("train.device", "cpu" if job.cpu_only else None)
    if ranks > 1:
        draft.note(
            f"To train on {ranks} devices of one host: torchrun --nproc-per-node {ranks} -m reeltrain train RECIPE"
        )


def put_recompute(draft: Draft) -> None:
    draft.put("train.recompute", "all" if draft["gradient_checkpointing"] else "auto")


def put_random_windows(draft: Draft) -> None:
    draft.keys |= {"data.window": "random", "cache.latents": False}
    draft.note("cache.latents is false, so that each epoch draws new windows as the original did. True is faster.")


def inside(folder: str, name: str) -> str:
    """Joined as text, so that the folder stays as it was typed."""
    return name if name.startswith("/") or not folder else f"{folder.rstrip('/')}/{name}"
