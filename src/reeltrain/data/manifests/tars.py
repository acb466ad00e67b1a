"""A tar archive as a dataset, with captions beside the clips as in WebDataset."""

import posixpath
from collections import Counter

from reeltrain.data.manifests.leftovers import is_paperwork, leftover_reason
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import suffix_of
from reeltrain.data.manifests.sidecars import pair_sidecars, parse_sidecar, stem_of
from reeltrain.data.records import Listing, Record, Skip
from reeltrain.errors import ReeltrainError
from reeltrain.media.archives import list_members, read_member
from reeltrain.media.folders import is_litter
from reeltrain.media.source import MEDIA_SUFFIXES, Source


def add_tar(listing: Listing, archive: str, options: Options) -> None:
    """Raises ReeltrainError if the archive cannot be listed."""
    names = sorted({name for name in list_members(archive) if not _is_littered(name)})
    clips = [name for name in names if suffix_of(name) in MEDIA_SUFFIXES]
    sharing = Counter(map(_sample_key, clips))
    # take.1.mp4 and take.2.mp4 share a key, so take.txt is the caption of neither.
    keys = {clip: key for clip in clips if sharing[key := _sample_key(clip)] == 1}
    pairs = pair_sidecars({clip: (clip, stem_of(clip), keys.get(clip, clip)) for clip in clips}, names)
    unused = set(names).difference(clips, pairs.values())

    def read(name: str) -> tuple[str, ...]:
        member = Source(archive, name)
        return parse_sidecar(read_member(member), str(member), options)

    for clip in clips:
        source, label_file = Source(archive, clip), f"{keys.get(clip, stem_of(clip))}.cls"
        try:
            captions = read(pairs[clip]) if clip in pairs else ()
            label = "".join(read(label_file)) if label_file in unused else ""
        except ReeltrainError as error:
            listing.skipped.append(Skip(str(source), f"Its caption cannot be read. {error}"))
        else:
            listing.records.append(Record(source, captions, label or None))
        unused.discard(label_file)
    for name in sorted(unused):
        if not is_paperwork(posixpath.basename(name)):
            listing.skipped.append(Skip(str(Source(archive, name)), leftover_reason(name)))


def _is_littered(member: str) -> bool:
    return any(is_litter(part) for part in member.split("/") if part != ".")


def _sample_key(member: str) -> str:
    """WebDataset groups members by their name up to its first dot."""
    folder, name = posixpath.split(member)
    return posixpath.join(folder, name.partition(".")[0])
