"""The content of a video file is kept, or a warning names it, or the file is rejected."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from support import compute_max_abs_error

from i2i.errors import VideoError
from i2i.pipelines.video.translate import translate_video
from i2i.runtime.frame_processor import FrameProcessor

IDENTITY = FrameProcessor(np.copy, use_temporal_filter=False)
GRAY_FRAMES = [np.full((48, 64, 3), 128, np.uint8)] * 10


def add_video_stream(output, codec, shape, pixel_format="yuv420p", **attributes):
    stream = output.add_stream(codec, 25)
    attributes |= {"height": shape[0], "width": shape[1], "pix_fmt": pixel_format}
    for name, value in attributes.items():
        setattr(stream.codec_context, name, value)
    return stream


def encode_frames(output, stream, arrays):
    for samples in arrays:
        frame = av.VideoFrame.from_ndarray(samples, "rgba" if samples.shape[2] == 4 else "rgb24")
        output.mux(stream.encode(frame))
    output.mux(stream.encode(None))


def write_video(path, arrays, codec="libx264", pixel_format="yuv420p", **attributes):
    with av.open(path, "w") as output:
        stream = add_video_stream(output, codec, arrays[0].shape, pixel_format, **attributes)
        encode_frames(output, stream, arrays)
    return path


def translate_clip(source, name, processor=IDENTITY, **options):
    translate_video(source, source.with_name(name), processor, **options)
    return source.with_name(name)


def decode_frames(path, pixel_format="rgb24"):
    with av.open(path) as container:
        decoder = container.streams.video[0].codec_context
        if decoder.name == "vp9":
            decoder = av.CodecContext.create("libvpx-vp9", "r")
        frames = [frame for packet in container.demux(video=0) for frame in decoder.decode(packet)]
    return [frame.to_ndarray(format=pixel_format) for frame in frames]


def make_rgba_frames(hidden_value=0):
    """Only the last frame is transparent, and the size is odd."""
    frames = np.full((3, 33, 49, 4), (200, 90, 30, 255), np.uint8)
    frames[-1, :, 16:32, 3], frames[-1, :, 32:] = 128, (*[hidden_value] * 3, 0)
    return frames


@pytest.mark.parametrize("quality", [None, 100])
@pytest.mark.parametrize("name", ["out.mov", "out.webm", "out.mkv"])
@pytest.mark.parametrize(
    ("source_name", "codec", "pixel_format"),
    [
        ("in.mov", "prores_ks", "yuva444p10le"),
        ("in.webm", "libvpx-vp9", "yuva420p"),
        ("in.avi", "png", "rgba"),
    ],
)
def test_alpha_is_kept(tmp_path, source_name, codec, pixel_format, name, quality):
    source = write_video(tmp_path / source_name, make_rgba_frames(), codec, pixel_format)
    actual = decode_frames(translate_clip(source, name, quality=quality), "rgba")
    assert len(actual) == 3 and compute_max_abs_error(actual[-1][16, 8::16, 3], (255, 128, 0)) <= 4
    assert compute_max_abs_error(actual[-1][16, 8, :3], (200, 90, 30)) <= 6


def test_mp4_rejects_transparency_but_takes_an_opaque_alpha_plane(tmp_path):
    source = write_video(tmp_path / "in.mov", make_rgba_frames(), "png", "rgba")
    with pytest.raises(VideoError, match="lose its transparency"):
        translate_clip(source, "out.mp4")
    assert list(tmp_path.iterdir()) == [source]
    write_video(source, make_rgba_frames()[:2], "png", "rgba")
    assert len(decode_frames(translate_clip(source, "out.mp4"))) == 2


def test_color_under_alpha_zero_does_not_reach_the_model(tmp_path):
    inputs = []
    source = write_video(tmp_path / "in.mov", make_rgba_frames(255), "png", "rgba")
    translate_clip(
        source,
        "out.mov",
        FrameProcessor(lambda rgb: inputs.append(rgb) or rgb, use_temporal_filter=False),
    )
    assert (np.array(inputs) == (200, 90, 30)).all()


def encode_tone(output, stream, channel_index=0):
    layout = stream.codec_context.layout
    samples = np.zeros((layout.nb_channels, 19_200), np.float32)
    samples[channel_index] = np.sin(np.arange(19_200) / 100) / 2
    frame = av.AudioFrame.from_ndarray(samples, "fltp", layout.name)
    frame.sample_rate, frame.pts = 48_000, 0
    output.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("name", ["out.mkv", "out.mp4", "out.mov", "out.webm"])
@pytest.mark.parametrize("source_name", ["in.mkv", "in.mp4"])
def test_chapters_titles_and_date_are_kept(tmp_path, source_name, name, caplog):
    date, titles = "2019-06-15T12:30:00.000000Z", ["Opening", "Finale \N{SNOWMAN}"]
    with av.open(tmp_path / source_name, "w") as output:
        output.metadata.update(title="Holiday", creation_time=date, comment="NEAR-HOME")
        video = add_video_stream(output, "libx264", GRAY_FRAMES[0].shape)
        audio = output.add_stream("aac", 48_000, layout="mono")
        audio.metadata.update(title="Commentary", language="eng")
        chapters = [
            {"id": index + 1, "start": index, "end": index + 1, "metadata": {"title": title}}
            for index, title in enumerate(titles)
        ]
        output.set_chapters([chapter | {"time_base": Fraction(1, 5)} for chapter in chapters])
        encode_frames(output, video, GRAY_FRAMES)
        encode_tone(output, audio)
    path = translate_clip(tmp_path / source_name, name)
    with av.open(path) as result:
        chapters, tags = result.chapters(), result.streams.audio[0].metadata
        assert [chapter["metadata"]["title"] for chapter in chapters] == titles
        assert float(chapters[1]["start"] * chapters[1]["time_base"]) == pytest.approx(0.2)
        assert (tags.get("title") or tags["name"], tags["language"]) == ("Commentary", "eng")
        assert (result.metadata["title"], result.metadata["creation_time"]) == ("Holiday", date)
    assert b"NEAR-HOME" not in path.read_bytes() and not caplog.text


@pytest.mark.parametrize(
    ("layout", "channel", "expected"),
    [
        ("5.1(side)", "SL", "BL"),
        ("5.0(side)", "SR", "BR"),
        ("4.0", "BC", "BC"),
        ("2.1", "LFE", "LFE"),
        ("3.0(back)", "FL", "FL"),
        ("stereo", "FR", "FR"),
    ],
)
def test_surround_audio_keeps_its_positions_in_webm(tmp_path, layout, channel, expected):
    with av.open(tmp_path / "in.mkv", "w") as output:
        video = add_video_stream(output, "libx264", GRAY_FRAMES[0].shape)
        audio = output.add_stream("ac3", 48_000, layout=layout)
        encode_frames(output, video, GRAY_FRAMES)
        names = [channel.name for channel in av.AudioLayout(layout).channels]
        encode_tone(output, audio, names.index(channel))
    with av.open(translate_clip(tmp_path / "in.mkv", "out.webm")) as result:
        frames = list(result.decode(audio=0))
    energies = sum(np.square(frame.to_ndarray()).sum(axis=1) for frame in frames)
    assert frames[0].layout.channels[energies.argmax()].name == expected
    assert energies.max() > 0.95 * energies.sum()


def test_audio_layout_may_change_within_a_stream(tmp_path):
    data = io.BytesIO()
    for layout in ("5.1(side)", "stereo"):
        with av.open(data, "w", "mpegts") as output:
            video = add_video_stream(output, "libx264", GRAY_FRAMES[0].shape)
            audio = output.add_stream("ac3", 48_000, layout=layout)
            encode_frames(output, video, GRAY_FRAMES)
            encode_tone(output, audio)
    (tmp_path / "in.ts").write_bytes(data.getvalue())
    with av.open(translate_clip(tmp_path / "in.ts", "out.webm")) as result:
        sample_count = sum(frame.samples for frame in result.decode(audio=0))
    assert sample_count / 48_000 == pytest.approx(0.8, abs=0.06)


CONTAINERS = [
    (".avi", "mpeg4"),
    (".flv", "flv"),
    (".wmv", "wmv2"),
    (".mkv", "libx264"),
    (".webm", "libvpx"),
    (".y4m", "wrapped_avframe"),
]


@pytest.mark.parametrize(("suffix", "codec"), [*CONTAINERS, (".ts", "libx264")])
def test_container_is_read_completely(tmp_path, suffix, codec, caplog):
    source = write_video(tmp_path / f"in{suffix}", GRAY_FRAMES, codec)
    assert compute_max_abs_error(decode_frames(translate_clip(source, "out.mp4")), GRAY_FRAMES) <= 3
    assert not caplog.text


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_truncated_short_video_is_rejected(tmp_path, suffix, codec, make_random_image):
    source = write_video(tmp_path / f"in{suffix}", make_random_image(12, 48, 64), codec)
    data = source.read_bytes()
    with av.open(source) as container:
        packet_offset = list(container.demux())[6].pos
    for size in (len(data) * 3 // 5, len(data) * 9 // 10, packet_offset):
        source.write_bytes(data[:size])
        with pytest.raises(VideoError, match="truncated"):
            translate_clip(source, "out.mp4")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("second_shape", "pixel_aspect", "expected_size"),
    [((160, 120), 1, (45, 45)), ((240, 320), 1, (30, 30)), ((120, 160), 2, (30, 60))],
)
def test_mid_stream_size_change_keeps_aspect_ratio(
    tmp_path, second_shape, pixel_aspect, expected_size
):
    data = b""
    for shape, aspect in (((120, 160), 1), (second_shape, pixel_aspect)):
        rgb = np.zeros((*shape, 3), np.uint8)
        rgb[20:80, 20:80] = 255
        attributes = {"sample_aspect_ratio": Fraction(aspect)}
        data += write_video(tmp_path / "part.ts", [rgb] * 5, **attributes).read_bytes()
    (tmp_path / "in.ts").write_bytes(data)
    frames = decode_frames(
        translate_clip(tmp_path / "in.ts", "out.mp4", FrameProcessor(np.copy)), "gray"
    )
    sizes = [[(frame > 128).any(axis).sum() for axis in (1, 0)] for frame in frames]
    assert compute_max_abs_error(sizes, [(60, 60)] * 5 + [expected_size] * 5) <= 1


def write_subtitled_video(path, texts):
    cues = (
        f"{n + 1}\n00:00:00,{n}00 --> 00:00:00,{n}90\n{text}\n\n" for n, text in enumerate(texts)
    )
    subtitles = av.open(io.BytesIO("".join(cues).encode()), format="srt")
    with subtitles, av.open(path, "w") as output:
        video = add_video_stream(output, "libx264", GRAY_FRAMES[0].shape)
        stream = output.add_stream_from_template(subtitles.streams[0])
        output.add_attachment("font.ttf", "font/ttf", b"glyphs")
        encode_frames(output, video, GRAY_FRAMES)
        for packet in subtitles.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "F/2.8, SS 500, ISO 100, EV 0, GPS (-123.45, -45.67, 18), D 12.0m",
        "[iso : 100] [latitude: 47.37] [longtitude: 8.54]",
        "HOME(W: 97.61, N: 30.18) 2021-03-14",
        "$GPRMC,123519,A,4807.038,N,01131.000,E",
        "45 km/h N47.37690 E008.54170",
        "47°22'36.8\"N 8°32'30.1\"E",
    ],
)
def test_subtitles_with_a_location_are_left_out(tmp_path, text, caplog):
    path = translate_clip(write_subtitled_video(tmp_path / "in.mkv", ["no fix", text]), "out.mkv")
    assert text.encode() not in path.read_bytes()
    assert "subtitle stream 1 (it contains a location)" in caplog.text


def test_ordinary_subtitles_and_fonts_are_kept_or_named(tmp_path, caplog):
    texts = ["Go home: 5 of us", "The GPS is broken, at 20°C", "Pi is 3.14159, later 12.50"]
    source = write_subtitled_video(tmp_path / "in.mkv", texts)
    with av.open(translate_clip(source, "out.mkv")) as result:
        assert [
            bytes(packet).decode() for packet in result.demux(subtitles=0) if packet.size
        ] == texts
        assert result.streams.attachments[0].data == b"glyphs" and not caplog.text
    translate_clip(source, "out.mp4")
    assert "leaves out subtitle stream 1, attachment stream 2" in caplog.text


def test_bitmap_subtitles_are_copied_with_a_warning(tmp_path, caplog):
    with av.open(tmp_path / "in.mkv", "w") as output:
        video = add_video_stream(output, "libx264", GRAY_FRAMES[0].shape)
        output.add_mux_stream("pgssub")
        encode_frames(output, video, GRAY_FRAMES)
    with av.open(translate_clip(tmp_path / "in.mkv", "out.mkv")) as result:
        assert len(result.streams.subtitles) == 1 and "unchecked for a location" in caplog.text
