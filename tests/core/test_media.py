"""Images, audio and video: each way to give them, what a model gets, and what it may give back."""

import base64
import contextlib
import io
import itertools
import json
import queue
import struct
import wave
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_from_bytes

import numpy as np
import PIL.Image
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import TiffImagePlugin, TiffTags
from support.origin import origin
from support.server import FRONTS, serve, write_files

import inferry

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def saved(pixels=PIXELS, format="PNG", **more):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, format, **more)
    return file.getvalue()


def recording():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(PIXELS.tobytes())
    return file.getvalue()


def claiming(width, height):
    """A small PNG whose header gives another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def tiff(pixels, order="<", *, compressed=False, photometric=1, bits=None):
    """Write a TIFF in layouts that Pillow cannot write. Pixels with three axes are one plane for each colour."""
    planes = pixels.astype(pixels.dtype.newbyteorder(order)).reshape(-1, *pixels.shape[-2:])
    strips = [plane.tobytes() for plane in planes]
    if bits:
        strips = [np.packbits(pixels[..., None] >> np.arange(bits)[::-1] & 1).tobytes()]
    strips = [zlib.compress(strip) if compressed else strip for strip in strips]
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM")
    tags = {
        "ImageWidth": pixels.shape[-1],
        "ImageLength": pixels.shape[-2],
        "BitsPerSample": (bits or 8 * pixels.itemsize,) * len(planes),
        "Compression": 8 if compressed else 1,
        "PhotometricInterpretation": photometric,
        "StripOffsets": tuple(itertools.accumulate(map(len, strips[:-1]), initial=0)),
        "SamplesPerPixel": len(planes),
        "RowsPerStrip": pixels.shape[-2],
        "StripByteCounts": tuple(map(len, strips)),
        "PlanarConfiguration": 2 if len(planes) > 1 else 1,
        "SampleFormat": ("uif".index(pixels.dtype.kind) + 1,) * len(planes),
    }
    directory.update({number: tags[tag.name] for number, tag in TiffTags.TAGS_V2.items() if tag.name in tags})
    file = io.BytesIO()
    directory.save(file)
    return file.getvalue() + b"".join(strips)


def b64(data):
    return base64.b64encode(data).decode()


def form(*parts):
    """The body and headers of a multipart form."""
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"; filename="a;name=b"\r\n\r\n'
    body = b"".join(head % name.encode() + value + b"\r\n" for name, value in parts) + b"--edge--\r\n"
    return body, {"Content-Type": "multipart/form-data; boundary=edge"}


def events(reply):
    assert reply.status == 200, reply.body
    return [json.loads(event.removeprefix(b"data: "))["output"] for event in reply.body.split(b"\n\n")[:-1]]


PNG = saved()
FILES = {"image": PNG, "audio": recording(), "video": b"\0\0\0\x18ftypmp42" + PIXELS.tobytes()}
ECHO = """
    from collections.abc import Iterator
    import inferry

    def predict(file: inferry.{0}) -> inferry.{0}:
        assert type(file) is inferry.{0}
        return file

    def generate(file: inferry.{0}) -> Iterator[str]:
        yield type(file).__name__
        yield file.data.hex()
"""
MODELS = {
    **{f"{kind}.py": ECHO.format(kind.title()) for kind in FILES},
    "widths.py": """
        import inferry

        @inferry.batched(max_size=4)
        def predict(image: list[inferry.Image]) -> list[list[int]]:
            return [[each.to_pil().width, len(image)] for each in image]
    """,
    "widths.toml": "max_wait_ms = 60000",
    "grey.py": """
        import inferry

        def predict(image: inferry.Image) -> list[int]:
            return image.to_numpy()[0, :, 0].tolist()
    """,
    "caption.py": """
        import inferry

        def predict(text: str, image: inferry.Image | None = None, times: int = 1, end: str = "", loud: bool = False):
            return (text.upper() if loud else text) * times + str(image and image.to_pil().width) + end
    """,
    "find.py": """
        from typing import TypedDict
        import numpy as np
        from inferry import Concept, Image, Region

        class Found(TypedDict):
            best: Concept
            regions: list[Region]
            thumbnail: Image

        def predict(image: Image, right: float = 0.5, label: str = "cat") -> Found:
            concept = Concept(np.str_(label), np.float32(0.25))
            regions = [Region(np.array([0, 0.25, right, 1]), [concept])]
            return Found(best=concept, regions=regions, thumbnail=image.to_pil().crop((0, 0, 3, 2)))
    """,
}
TEXTS = {
    "base64": b64,
    "base64 in lines": lambda data: base64.encodebytes(data).decode(),
    "unpadded url-safe base64": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "data URI": lambda data: f"data:application/octet-stream;base64,{b64(data)}",
    "quoted data URI": lambda data: f"data:,{quote_from_bytes(data)}",
}


@pytest.fixture(scope="module")
def site():
    with origin({f"/{kind}": data for kind, data in FILES.items()}) as site:
        yield site


@pytest.fixture(scope="module", params=FRONTS)
def server(request, site, tmp_path_factory):
    with serve(
        write_files(tmp_path_factory.mktemp("models"), MODELS), "--allow-url-host", site.host, front=request.param
    ) as server:
        yield server


def texts(kind, site):
    return [*(write(FILES[kind]) for write in TEXTS.values()), f"{site.url}/{kind}"]


@pytest.mark.parametrize("kind", FILES)
def test_json_routes_take_a_file_in_each_of_its_forms(server, site, kind):
    wrapped = {"b64": b64(FILES[kind])}
    values = [*texts(kind, site), wrapped]
    assert server.predict(kind, values).json == {"predictions": [wrapped] * len(values)}
    for value in values:
        assert server.predict(kind, [{"file": value}]).json == {"predictions": [wrapped]}
        assert server.post(f"/v2/models/{kind}/generate", {"file": value}).json["output"] == wrapped
        streamed = server.post(f"/v2/models/{kind}/generate_stream", {"file": value})
        assert events(streamed) == [kind.title(), FILES[kind].hex()]


@pytest.mark.parametrize("kind", FILES)
def test_a_file_may_be_the_whole_body_or_a_part_of_a_form(server, site, kind):
    data = FILES[kind]
    labels = [{}, {"Content-Type": f"{kind}/x-any"}, {"Content-Type": "application/x-www-form-urlencoded"}]
    forms = [form(("file", data)), form(("file", f"{site.url}/{kind}".encode()))]
    for body, headers in [*((data, label) for label in labels), *forms]:
        assert server.post(f"/v1/models/{kind}:predict", body, headers).json == {"predictions": [{"b64": b64(data)}]}
        assert events(server.post(f"/v2/models/{kind}/generate_stream", body, headers)) == [kind.title(), data.hex()]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritonclient_sends_a_file_in_each_of_its_forms_and_gets_bytes_back(server, site, kind, protocol):
    module = getattr(tritonclient, protocol)
    values = np.array([FILES[kind], *(text.encode() for text in texts(kind, site))], object)
    tensor = module.InferInput("file", values.shape, "BYTES").set_data_from_numpy(values)
    with contextlib.closing(module.InferenceServerClient(getattr(server, protocol))) as client:
        assert client.infer(kind, [tensor]).as_numpy("output").tolist() == [FILES[kind]] * len(values)


def test_a_grpc_stream_takes_a_url(server, site):
    url, results = np.array([f"{site.url}/image"], object), queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("output")[0]))
        client.async_stream_infer(
            "image", [tritonclient.grpc.InferInput("file", [1], "BYTES").set_data_from_numpy(url)]
        )
        assert [results.get(timeout=60) for _ in range(2)] == [b"Image", PNG.hex().encode()]


@pytest.mark.parametrize("data", [b"P2 2 1 255 10 20", b"P5 2 2 255 abcd"])
def test_an_image_whose_bytes_are_all_letters_is_not_taken_for_base64(server, data):
    assert server.post("/v1/models/image:predict", data).json == {"predictions": [{"b64": b64(data)}]}


def test_the_images_of_several_callers_share_a_batch(server):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda width: server.predict("widths", [b64(saved(PIXELS[:, :width]))]), range(1, 5))
        assert [reply.json["predictions"] for reply in replies] == [[[width, 4]] for width in range(1, 5)]


def test_an_image_that_cannot_be_decoded_fails_only_its_caller(server):
    with ThreadPoolExecutor(4) as pool:
        files = [PNG, PNG[:200], b"\x89PNG no more", PNG]
        replies = list(pool.map(lambda data: server.predict("widths", [b64(data)]), files))
    assert [reply.status for reply in replies] == [200, 400, 400, 200]
    assert [replies[index].json["predictions"][0][0] for index in (0, 3)] == [30, 30]
    assert "cannot be decoded" in replies[1].error
    assert replies[2].error.startswith("instance 0: input 'image': expected an image")


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("value", ["", "cat.jpg", "/photos/cat.jpg", "abcde", "data:;base64,!", {"b64": "!"}, 7, None])
def test_what_is_no_file_is_a_400_that_names_the_input(server, kind, value):
    for reply in server.predict(kind, [value]), server.post(f"/v2/models/{kind}/generate_stream", {"file": value}):
        assert (reply.status, reply.error.removeprefix("instance 0: ")[:12]) == (400, "input 'file'")


@pytest.mark.parametrize(
    ("kind", "other"), [("image", "audio"), ("image", "video"), ("audio", "image"), ("video", "audio")]
)
def test_a_file_of_another_kind_is_a_400(server, kind, other):
    reply = server.predict(kind, [b64(FILES[kind]), b64(FILES[other])])
    assert reply.status == 400
    assert reply.error.startswith("instance 1: input 'file': expected a")


@pytest.mark.parametrize("side", [8001, 10_000, 100_000])
def test_an_image_of_too_many_pixels_is_refused_by_its_header(server, side):
    reply = server.predict("image", [b64(claiming(side, side))])
    assert reply.status == 400
    assert "at most 64000000 pixels" in reply.error


def test_an_optional_image_may_be_left_out_of_a_request_a_row_or_a_form(server):
    assert server.predict("caption", [{"text": "a"}]).json == {"predictions": ["aNone"]}
    rows = [{"text": "a"}, {"text": "b", "image": b64(PNG)}, {"text": "c", "image": None}]
    assert server.predict("caption", rows).json == {"predictions": ["aNone", "b30", "cNone"]}
    for parts in [("text", b"a")], [("text", b"a"), ("image", b"")]:
        assert server.post("/v1/models/caption:predict", *form(*parts)).json == {"predictions": ["aNone"]}


def test_a_form_has_options_and_a_row_for_each_repeat_of_a_name(server):
    rows = [("text", "é".encode()), ("image", PNG), ("text", b"12"), ("image", saved(PIXELS[:, :7]))]
    reply = server.post("/v1/models/caption:predict?end=007", *form(*rows, ("times", b"2"), ("loud", b"True")))
    assert reply.json == {"predictions": ["ÉÉ30007", "12127007"]}


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (form(("text", b"a"), ("times", b"1"), ("times", b"2")), 400, "option 'times': expected it once"),
        (form(("text", b"a"), ("times", b"many")), 400, "option 'times': expected int"),
        (form(("text", b"a"), ("imag", PNG)), 400, "did you mean 'image'?"),
        (form(("text", b"a"), ("text", b"b"), ("image", PNG)), 400, "expected 2 rows"),
        (form(("text", PNG)), 400, "expected UTF-8 text"),
        (form(("image", PNG)), 400, "'text'"),
        (form(), 400, "'text'"),
        (form(("", b"a")), 400, "no Content-Disposition with a name"),
        (form(*[("text", b"a")] * 1025), 413, "over 1024 parts"),
        ((form(("text", b"a"))[0][:-10], form()[1]), 400, "cut short"),
        ((b"--edge\r\nno head\r\n--edge--", form()[1]), 400, "no Content-Disposition"),
        ((form(("text", b"a"))[0], {"Content-Type": "multipart/form-data"}), 400, "needs a boundary"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(server, request_, status, cause):
    for route in "/v1/models/caption:predict", "/v2/models/caption/generate_stream":
        reply = server.post(route, *request_)
        assert reply.status == status
        assert cause in reply.error


def test_concepts_regions_and_pillow_images_are_results(server):
    [found] = server.post("/v1/models/find:predict?right=0.75&label=caf%C3%A9", PNG).json["predictions"]
    concept = {"name": "café", "value": 0.25}
    assert (found["best"], found["regions"]) == (concept, [{"box": [0, 0.25, 0.75, 1], "concepts": [concept]}])
    assert np.array_equal(inferry.Image(base64.b64decode(found["thumbnail"]["b64"])).to_numpy(), PIXELS[:2, :3])


def test_a_query_that_is_not_utf_8_is_refused_and_not_repaired(server):
    reply = server.post("/v1/models/find:predict?label=caf%E9", PNG)
    assert (reply.status, reply.error[:28]) == (400, "'label': expected UTF-8 text")


def test_a_box_in_pixels_is_the_fault_of_the_model(server):
    reply = server.post("/v1/models/find:predict?right=30", PNG)
    assert reply.status == 500
    assert "between 0 and 1" in reply.error


@pytest.mark.parametrize(
    ("format", "more"), [*((f, {}) for f in ("PNG", "BMP", "TIFF", "PPM")), ("WEBP", {"lossless": True})]
)
def test_to_numpy_gives_the_pixels_in_an_array_that_may_be_changed(format, more):
    array = inferry.Image(saved(format=format, **more)).to_numpy()
    assert (array.dtype, array.flags.writeable, array.tolist()) == (np.uint8, True, PIXELS.tolist())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_an_image_is_turned_upright(format, orientation, turns):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    upright = np.rot90(inferry.Image(saved(format=format)).to_numpy(), turns)
    assert np.array_equal(inferry.Image(saved(format=format, exif=exif)).to_numpy(), upright)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_to_eight_unless_the_mode_is_kept(format):
    image = inferry.Image(saved(np.array([[0, 0x8000, 0xFFFF]], np.uint16), format))
    assert image.to_numpy().tolist() == [[[0] * 3, [128] * 3, [255] * 3]]
    assert image.to_numpy(None).tolist() == [[0, 0x8000, 0xFFFF]]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "CMYK", "YCbCr", "HSV", "1"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_wide_values_of_a_known_scale_convert_as_the_same_picture_in_eight_bits(dtype, white, order, compressed, mode):
    grey = PIXELS[..., 0]
    values = (grey * (white / 255)).round(7).astype(dtype)
    image = inferry.Image(tiff(values, order, compressed=compressed))
    assert np.array_equal(image.to_numpy(mode), inferry.Image(saved(grey)).to_numpy(mode))
    assert np.array_equal(image.to_numpy(None), values)
    assert np.array_equal(image.to_numpy("F"), values)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (tiff(np.array([[0, 0x800, 0xFFF, 0x10]], np.uint16), bits=12), [0, 128, 255, 1]),
        (tiff(np.array([[0, 0x8000, 0xFFFF]], np.uint16), photometric=0), [255, 127, 0]),
        (tiff(np.array([[0, 0.2, 1]], np.float32), photometric=0), [255, 204, 0]),
        (tiff(np.array([[-1e-4, 0.2, 1.0001]], np.float32)), [0, 51, 255]),
        (b"P2 3 1 1023 0 512 1023", [0, 128, 255]),
    ],
    ids=["12 bits", "white is zero", "white is 0.0", "rounding errors", "10-bit PGM"],
)
def test_the_scale_comes_from_the_header_of_the_file(data, expected):
    assert inferry.Image(data).to_numpy("L").tolist() == [expected]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_sixteen_bit_colours_in_separate_planes_are_scaled(order, compressed):
    planes = np.moveaxis(PIXELS, 2, 0).astype(np.uint16) * 256 + 7
    assert np.array_equal(inferry.Image(tiff(planes, order, compressed=compressed, photometric=2)).to_numpy(), PIXELS)


def test_the_transparent_value_of_a_sixteen_bit_png_stays_transparent():
    image = inferry.Image(saved(np.array([[0x8000, 0x8001]], np.uint16), transparency=0x8000))
    assert image.to_numpy("RGBA").tolist() == [[[128, 128, 128, 0], [128, 128, 128, 255]]]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values", "cause"),
    [
        *((f"{order}f4", [0, 255], "float32 values from 0.0 to 255.0") for order in "<>"),
        ("<f4", [-1, 1], "float32 values from -1.0 to 1.0"),
        ("<f4", [0, np.inf], "float32 values from 0.0 to inf"),
        ("<f4", [0, np.nan], "float32 values that include NaN"),
        ("<i1", [-100, 100], "int8 values from -100 to 100"),
        *((f"{order}i2", [-1000, 3000], "values from -1000 to 3000") for order in "<>"),
        *((f"{order}i4", [0, 65535], "int32 values from 0 to 65535") for order in "<>"),
        ("<u4", [1, 2**31], "uint32 values from 1 to 2147483648"),
    ],
)
def test_values_of_an_unknown_scale_are_refused_unless_they_are_kept(dtype, values, cause, compressed):
    image = inferry.Image(tiff(np.array([values], dtype), dtype[0], compressed=compressed))
    for mode in "RGB", "L", "P", "1":
        with pytest.raises(inferry.InvalidInput, match=rf"{cause}.*to_numpy\(None\)"):
            image.to_pil(mode)
    for mode in None, "F":
        np.testing.assert_array_equal(image.to_numpy(mode), [values])


@pytest.mark.parametrize("mode", ["I", "I;16", "I;16B"])
def test_a_wide_integer_mode_keeps_the_values_or_refuses_them(mode):
    for dtype in "uint16", "int32", "float32":
        assert inferry.Image(tiff(np.array([[3, 60000]], dtype), ">")).to_numpy(mode).tolist() == [[3, 60000]]
    for values in np.array([[0.5]], np.float32), np.array([[2**31]], np.uint32):
        with pytest.raises(inferry.InvalidInput, match=f"which mode '{mode}' cannot hold"):
            inferry.Image(tiff(values)).to_pil(mode)


@pytest.mark.parametrize("values", [np.array([[0.25, -3]], np.float32), np.array([[-5, 100_000]], np.int32)])
def test_from_pil_keeps_values_that_png_cannot_hold(values):
    assert np.array_equal(inferry.Image.from_pil(PIL.Image.fromarray(values)).to_numpy(None), values)


def test_a_float_tiff_reaches_the_model_scaled_or_is_a_400(server):
    values = np.array([[0, 0.2, 1]], np.float32)
    assert server.post("/v1/models/grey:predict", saved(values, "TIFF")).json == {"predictions": [[0, 51, 255]]}
    reply = server.post("/v1/models/grey:predict", saved(values * 1000, "TIFF"))
    assert reply.status == 400
    assert "float32 values from 0.0 to 1000.0" in reply.error


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("1", "BMP")]
)
def test_every_mode_becomes_rgb_unless_it_is_kept(mode, format):
    image = inferry.Image.from_pil(PIL.Image.fromarray(PIXELS).convert(mode), format)
    assert (image.to_numpy().shape, image.to_pil(None).mode) == (PIXELS.shape, mode)


@pytest.mark.parametrize(
    ("data", "cause"), [(claiming(8001, 8000), "got 8001x8000"), (b"%!PS-Adobe-3.0 EPSF-3.0", "expected an image")]
)
def test_to_pil_decodes_neither_a_huge_image_nor_postscript(data, cause):
    with pytest.raises(inferry.InvalidInput, match=cause):
        inferry.Image(data).to_pil()
