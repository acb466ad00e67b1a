"""Decodes a video stream with FFmpeg, into frames with timestamps."""

import re
import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, cast

import av
import av.logging
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from reeltrain.core.errors import first_line
from reeltrain.data.media.source import MAX_PIXELS, MAX_VIDEO_SIDE, Crop, MediaError, Source, check_size

DEEPEST_REORDERING = 16  # frames; the most that H.264 and HEVC allow

_REPAIR = "Copy it again, or re-encode it with ffmpeg."
_OPEN_OPTIONS = {
    # Only formats that hold their own data: playlists and concat scripts would open other files and URLs.
    # The audio formats are here so that sound is refused as sound.
    "format_whitelist": "mov,matroska,avi,flv,mpegts,mpeg,ogg,asf,mxf,dv,nut,ivf,rm,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,av1,vvc,h261,h263,vc1,vc1test,dirac,dnxhd,apv,mjpeg,mpjpeg,jpeg_pipe,"
    "wtv,gxf,swf,flic,bink,smk,roq,nsv,nuv,dhav,cine,"
    "dpx_pipe,exr_pipe,hdr_pipe,jpegls_pipe,xwd_pipe,png_pipe,"
    "mp3,wav,flac,aac",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
_WITHOUT_PRESENTATION_TIMES = ("avi", "asf")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_ASSUMED_FPS = 25.0
_ARTWORK = Disposition.attached_pic | Disposition.timed_thumbnails
_COVER_PATIENCE = 300
"""A track with one picture, while another has this many, is cover art."""
_CROPPING = re.compile(r"^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE)
_log_lock = threading.Lock()


class Decoder:
    def __init__(self, source: Source, container: InputContainer, stream: VideoStream, *, draft: bool) -> None:
        check_size(source, stream.width, stream.height, MAX_VIDEO_SIDE)
        self.source = source
        self.container = container
        self.stream = stream
        self.tick = float(self.stream.time_base or 1)
        rates = (self.stream.guessed_rate, self.stream.average_rate, self.stream.base_rate)
        self.declared_rates = [float(rate) for rate in rates if rate] or [_ASSUMED_FPS]
        self._stores_presentation_times = container.format.name not in _WITHOUT_PRESENTATION_TIMES
        self.cut_short = False
        """Whether the file ended in the middle of a frame."""
        self._decoding_times: deque[int] = deque(maxlen=DEEPEST_REORDERING + 1)
        self._codec = _codec_for(self.stream)
        # With threads, whether and where damage is reported would vary. Callers read files in parallel instead.
        self._codec.thread_count = 1
        self._codec.options = {"max_pixels": str(MAX_PIXELS)} | ({"skip_loop_filter": "all"} if draft else {})

    def crop(self) -> Crop:
        """Returns the container's crop: Matroska's PixelCrop, or MP4's and AVIF's clean aperture."""
        if not self.container.format.name.startswith(("mov", "matroska")):
            return Crop()
        # PyAV gives a stream's side data only as the text that FFmpeg logs, and the log level is the whole process's.
        with _log_lock, av.logging.Capture(local=False):
            level = av.logging.get_level()
            av.logging.set_level(av.logging.INFO)
            try:
                text = self.container.dumps_format()  # type: ignore[attr-defined]
            finally:
                av.logging.set_level(level)
        own = text.partition(f"\n  Stream #0:{self.stream.index}")[2].partition("\n  Stream ")[0]
        return Crop(*map(int, found.groups())) if (found := _CROPPING.search(own)) else Crop()

    def seek(self, stamp: int) -> None:
        self.container.seek(stamp, stream=self.stream)
        self._codec.flush_buffers()
        self._decoding_times.clear()
        if self.container.format.name == "mpeg":
            # A program stream stamps only the first frame of each block, and FFmpeg counts on from there. The first
            # stamp after a seek may go to the tail of an earlier frame, so pass over packets until the next is known.
            stamped = (packet for packet in self._packets() if packet.pos is not None)
            next(islice(stamped, 2, None), None)

    def packet_stamps(self) -> list[int]:
        """Returns the shown packets' timestamps in stored order, without decoding."""
        stamps = (p.pts if self._stores_presentation_times else p.dts for p in self._packets() if not p.is_discard)
        return [stamp for stamp in stamps if stamp is not None]

    def _packets(self) -> Iterator["av.Packet[VideoStream]"]:
        try:
            # An empty packet repeats a frame in some formats, and would tell the decoder that the stream has ended.
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except av.InvalidDataError:
            self.cut_short = True

    def frames(self) -> Iterator[tuple[int | None, av.VideoFrame]]:
        """Yields (timestamp in ticks or None, frame) in display order, from the current position."""
        previous: int | None = None
        step = 0
        for frame in self._intact_frames():
            check_size(self.source, frame.width, frame.height, MAX_VIDEO_SIDE)
            stamp = frame.pts if self._stores_presentation_times else self._slot_of(frame, previous)
            if previous is not None:
                if stamp is None:
                    stamp = previous + (step or frame.duration or 1)
                step = stamp - previous
            previous = stamp
            yield stamp, frame

    def _slot_of(self, frame: av.VideoFrame, previous: int | None) -> int | None:
        """Returns a frame's time in a format without presentation times, from the packets' decoding times."""
        recent = self._decoding_times
        if frame.dts is None:  # the decoder is being drained
            return next((time for time in recent if previous is None or time > previous), None)
        delay = self._codec.reorder_depth
        return recent[-1 - delay] if delay < len(recent) else None

    def _intact_frames(self) -> Iterator[av.VideoFrame]:
        """Yields good frames. Damage is skipped at the ends of a cut recording, and refused in between."""
        count = 0
        packets = self._packets()
        following = next(packets, None)
        while following is not None:
            packet, following = following, next(packets, None)
            frames, intact = ([], False) if packet.is_corrupt and following is None else self._decode(packet)
            if not intact and count and following is not None:
                raise MediaError(self.source, f"The video is damaged after frame {count}. {_REPAIR}")
            self.cut_short |= not intact and following is None
            count += len(frames)
            yield from frames
        frames, intact = self._decode(None)
        self.cut_short |= not intact
        yield from frames

    def _decode(self, packet: "av.Packet[VideoStream] | None") -> tuple[list[av.VideoFrame], bool]:
        """Returns the packet's good frames, and whether all were good."""
        if packet is not None and packet.dts is not None:
            self._decoding_times.append(packet.dts)
        try:
            frames = self._codec.decode(packet)
        except (av.InvalidDataError, av.error.PermissionError):  # older decoders return -1, which reads as EPERM
            return [], False
        good = [frame for frame in frames if not frame.is_corrupt]
        return good, len(good) == len(frames)


@contextmanager
def open_decoder(source: Source, content: IO[bytes], *, draft: bool = False) -> Iterator[Decoder]:
    """Opens the video at its start. `draft` trades accuracy for speed."""
    with ffmpeg_errors(source):
        with _open_container(content) as container:
            streams = _video_streams(source, container)
            if len(streams) == 1 or streams[0].frames > 1:
                yield Decoder(source, container, streams[0], draft=draft)
                return
            index = _first_that_moves(container, streams).index
        with _open_container(content) as container:
            yield Decoder(source, container, cast(VideoStream, container.streams[index]), draft=draft)


def _open_container(content: IO[bytes]) -> InputContainer:
    content.seek(0)
    return av.open(content, "r", options=_OPEN_OPTIONS, metadata_errors="replace")


@contextmanager
def ffmpeg_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        cause = error.strerror or first_line(error)
        reason = f"The file is cut short, damaged or not a video or image of a known format ({cause}). {_REPAIR}"
        raise MediaError(source, reason) from error


def no_frames(source: Source) -> MediaError:
    return MediaError(source, f"No frame decodes: the video is cut short, damaged or encrypted. {_REPAIR}")


def _video_streams(source: Source, container: InputContainer) -> list[VideoStream]:
    """Returns the candidate video streams, the likeliest first."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _ARTWORK]
    if not streams:
        raise MediaError(source, "The file has no video stream, at most sound or cover art. Remove it.")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise MediaError(source, "There is no decoder for the video's codec. Re-encode it as H.264.")
    return sorted(streams, key=lambda s: (not s.disposition & Disposition.default, -s.width * s.height))


def _first_that_moves(container: InputContainer, streams: list[VideoStream]) -> VideoStream:
    """Returns the first stream with several frames, since cover art may be an ordinary track."""
    counts: Counter[int] = Counter()
    best = streams[0].index
    with suppress(av.InvalidDataError):  # decoding meets the damage again, and reports it
        for packet in container.demux(streams):
            counts[packet.stream.index] += packet.size > 0
            if counts[best] > 1 or (counts[best] and counts.total() > _COVER_PATIENCE):
                break
    return next((stream for stream in streams if counts[stream.index] > 1), streams[0])


def _codec_for(stream: VideoStream) -> VideoCodecContext:
    # WebM keeps alpha beside the picture, where only libvpx looks for it.
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    own = stream.codec_context
    if tags.get("alpha_mode") != "1" or own.name not in _ALPHA_DECODERS:
        return own
    return cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[own.name], "r"))
