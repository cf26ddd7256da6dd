"""Decoding and resizing, against Pillow and against Transformers' preprocessing."""

import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

CENTRAL_SQUARE, CONVNEXT = 0, 1
SIDE = 24


@pytest.fixture
def dump(build_dir, tmp_path):
    """Gives the stored square of each (name, rule, side, crop_pct, filter), or the error's text."""

    def run(requests):
        lines = "".join(" ".join(map(str, request)) + "\n" for request in requests)
        errors = subprocess.check_output(
            [build_dir / "test" / "dump_images"], input=lines, text=True, cwd=tmp_path
        )
        results = []
        for (name, *_), error in zip(requests, errors.splitlines(), strict=True):
            planes = None if error else np.fromfile(tmp_path / f"{name}.planes", np.uint8)
            results.append(error or planes.reshape(3, round((planes.size / 3) ** 0.5), -1))
        return results

    return run


def noise(width, height, channels=3, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    )


def test_resizing_gives_the_bytes_of_transformers_preprocessor(dump, tmp_path):
    from transformers.models.convnext.image_processing_pil_convnext import ConvNextImageProcessorPil

    random = np.random.default_rng(0)
    sizes = [*random.integers(4, 300, size=(40, 2)).tolist(), [1, 1], [900, 9], [640, 480], [500, 333]]
    sides = [*random.integers(16, 70, size=42).tolist(), 224, 384]
    requests = []
    for number, (size, side) in enumerate(zip(sizes, sides, strict=True)):
        noise(*size, seed=number).save(tmp_path / f"{number}.bmp")
        requests.append((f"{number}.bmp", CONVNEXT, side, (0.875, 0.95, 1)[number % 3], 2 + number % 2))
    for (name, _, side, crop_pct, resample), stored in zip(requests, dump(requests), strict=True):
        processor = ConvNextImageProcessorPil(
            size={"shortest_edge": side},
            crop_pct=crop_pct,
            resample=resample,
            do_rescale=False,
            do_normalize=False,
        )
        margin = (stored.shape[1] - side) // 2
        expected = processor(Image.open(tmp_path / name))["pixel_values"][0]
        np.testing.assert_array_equal(
            stored[:, margin : margin + side, margin : margin + side], expected, name
        )


def save_variants(folder):
    colour, clear = noise(SIDE, SIDE), noise(SIDE, SIDE, channels=4)
    for name, (image, options) in {
        "camera.jpg": (colour, {}),
        "progressive.jpg": (colour, {"progressive": True}),
        "grey.jpg": (colour.convert("L"), {}),
        "cmyk.jpg": (Image.frombytes("CMYK", clear.size, clear.tobytes()), {}),
        "really-png.jpg": (colour, {"format": "PNG"}),
        "alpha.png": (clear, {}),
        "grey-alpha.png": (clear.convert("LA"), {}),
        "palette.png": (colour.quantize(16), {"transparency": 3}),
        "one-bit.png": (colour.convert("1"), {}),
        "lossy.webp": (colour, {}),
        "alpha.webp": (clear, {"lossless": True}),
        "moving.webp": (colour, {"save_all": True, "append_images": [clear]}),
        "moving.gif": (colour, {"save_all": True, "append_images": [ImageOps.invert(colour)]}),
        "colour.bmp": (colour, {}),
        "palette.bmp": (colour.quantize(200), {}),
    }.items():
        image.save(folder / name, **options)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for extension in ("jpg", "png", "webp"):
            noise(SIDE + 6, SIDE).save(folder / f"turned{orientation}.{extension}", exif=exif)
    jpeg = (folder / "camera.jpg").read_bytes()
    (folder / "stray-bytes.jpg").write_bytes(jpeg.replace(b"\xff\xda", b"\0\0\xff\xda", 1) + b"trailer")
    return sorted(path.name for path in folder.iterdir())


def test_every_kind_of_file_gives_what_a_viewer_shows(dump, tmp_path):
    names = save_variants(tmp_path)
    for name, stored in zip(names, dump([(name, CENTRAL_SQUARE, SIDE, 1, 2) for name in names]), strict=True):
        seen = ImageOps.exif_transpose(Image.open(tmp_path / name)).convert("RGBA")
        seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen).convert("RGB")
        left, top = ((length - SIDE) // 2 for length in seen.size)
        expected = np.array(seen.crop((left, top, left + SIDE, top + SIDE))).transpose(2, 0, 1)
        assert not isinstance(stored, str), stored
        np.testing.assert_array_equal(stored, expected, name)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def write_png(path, width, height, rows):
    """Of 16-bit colours, which Pillow does not write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + png_chunk(b"IEND", b""))


def test_sixteen_bits_give_their_upper_eight(dump, tmp_path):
    deep = np.random.default_rng(0).integers(2**16, size=(SIDE, SIDE, 3), dtype=np.uint16)
    write_png(tmp_path / "colour.png", SIDE, SIDE, [row.astype(">u2").tobytes() for row in deep])
    Image.fromarray(deep[..., 0]).save(tmp_path / "grey.png")
    colour, grey = dump([(name, CENTRAL_SQUARE, SIDE, 1, 2) for name in ("colour.png", "grey.png")])
    np.testing.assert_array_equal(colour, deep.transpose(2, 0, 1) >> 8)
    np.testing.assert_array_equal(grey, [deep[..., 0] >> 8] * 3)


def test_no_damaged_file_passes_for_an_image(dump, tmp_path):
    causes = {}
    for name in ("camera.jpg", "progressive.jpg", "alpha.png", "lossy.webp", "colour.bmp", "still.gif"):
        noise(64, 64).save(tmp_path / name, progressive="progressive" in name)
        whole = (tmp_path / name).read_bytes()
        for length in (0, 16, 100, len(whole) // 2, len(whole) - 20):
            (tmp_path / f"{length}-{name}").write_bytes(whole[:length])
            causes[f"{length}-{name}"] = "damaged or cut short"
    flipped = bytearray((tmp_path / "alpha.png").read_bytes())
    flipped[5000] ^= 1
    (tmp_path / "flipped.png").write_bytes(flipped)
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    noise(8, 8).save(tmp_path / "scan.tiff")
    write_png(tmp_path / "huge.png", 2**31 - 1, 2**31 - 1, [])
    causes |= {"flipped.png": "damaged", "page.jpg": "not a PNG or JPEG", "scan.tiff": "Convert it"}
    causes |= {"huge.png": "the limit is 64,000,000"}
    errors = dump([(name, CENTRAL_SQUARE, SIDE, 1, 2) for name in causes])
    for (name, cause), error in zip(causes.items(), errors, strict=True):
        assert isinstance(error, str), name
        assert error.startswith(name)
        assert cause in error
