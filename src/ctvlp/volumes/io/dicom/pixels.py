"""DICOM pixel data, plain or compressed, decoded a frame at a time."""

import struct
from collections.abc import Iterator, Sequence
from io import BytesIO

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.dicom.frames import UNDEFINED_LENGTH, DicomFrame, Pixels
from ctvlp.volumes.io.stream import READ_ERRORS, require_room

AIR_HU = -1024
_TOP_HU = 3071
_WRAPPED = 2**16 - 4096  # unsigned values from here up are negative numbers that have lost their sign


def stored_dtype(pixels: Pixels) -> np.dtype:
    if pixels.bits_allocated not in (8, 16, 32):
        cause = f"has {pixels.bits_allocated} bits a pixel, not 8, 16 or 32"
        raise VolumeError(cause, "Give the CT images themselves.", source=pixels.path)
    return np.dtype(f"{'i' if pixels.signed else 'u'}{pixels.bits_allocated // 8}")


def require_complete(frames: Sequence[DicomFrame]) -> None:
    """Refuse uncompressed pixel data that is shorter than its header claims, before anything is allocated."""
    for pixels in dict.fromkeys(frame.pixels for frame in frames if frame.pixels.length != UNDEFINED_LENGTH):
        held = pixels.length if pixels.offset is None else min(pixels.length, pixels.file.size - pixels.offset)
        require_room((pixels.frames, pixels.rows, pixels.columns), stored_dtype(pixels).itemsize, held, pixels.path)


def decode_frames(frames: Sequence[DicomFrame]) -> Iterator[np.ndarray]:
    """Each frame's stored values, indexed [row, column]."""
    loaded, chunks = None, list[bytes]()
    for frame in frames:
        pixels = frame.pixels
        try:
            if pixels.length != UNDEFINED_LENGTH and pixels.offset is not None and not pixels.file.member:
                size = pixels.rows * pixels.columns * pixels.bits_allocated // 8
                with pixels.path.open("rb") as file:
                    file.seek(pixels.offset + frame.index * size)
                    data = file.read(size)
            else:
                if loaded is not pixels:
                    loaded, chunks = pixels, _chunks(pixels)
                data = chunks[frame.index]
            values = _keep_stored_bits(_decode(data, pixels), pixels)
        except (*READ_ERRORS, IndexError, struct.error) as error:
            remedy = "Copy it again, or export it uncompressed."
            raise VolumeError(f"its pixels cannot be decoded ({error})", remedy, source=pixels.path) from error
        yield _pad_with_air(values, frame)


def _chunks(pixels: Pixels) -> list[bytes]:
    """The bytes of each frame of a file that is compressed, deflated or in a zip file."""
    with pixels.file.open() as file:
        data = pydicom.dcmread(file, force=True).PixelData if pixels.offset is None else file.read()[pixels.offset :]
    if pixels.length == UNDEFINED_LENGTH:
        return list(generate_frames(BytesIO(data), number_of_frames=pixels.frames))
    size = pixels.rows * pixels.columns * pixels.bits_allocated // 8
    return [data[index * size : (index + 1) * size] for index in range(pixels.frames)]


def _decode(data: bytes, pixels: Pixels) -> np.ndarray:
    dtype, shape = stored_dtype(pixels), (pixels.rows, pixels.columns)
    if pixels.length != UNDEFINED_LENGTH:
        stored = np.frombuffer(data, dtype.newbyteorder(">" if pixels.big_endian else "<"))
        return stored.reshape(shape).astype(dtype, copy=False)
    if pixels.syntax == uid.RLELossless:
        return np.frombuffer(imagecodecs.dicomrle_decode(data, dtype), dtype).reshape(shape)
    bits = pixels.bits_allocated
    if pixels.syntax in uid.JPEG2000TransferSyntaxes:
        decode, (claimed, bits) = imagecodecs.jpeg2k_decode, _jpeg2000_header(data)
    elif pixels.syntax in uid.JPEGLSTransferSyntaxes:
        decode, claimed = imagecodecs.jpegls_decode, _jpeg_shape(data)  # type: ignore[assignment]
    elif pixels.syntax in uid.JPEGTransferSyntaxes:
        decode, claimed = imagecodecs.jpeg8_decode, _jpeg_shape(data)  # type: ignore[assignment]
    else:
        raise ValueError(f"{uid.UID(pixels.syntax).name or 'their compression'} is not supported")
    if claimed != shape:
        raise ValueError(f"the header says {shape} and the compressed image {claimed}")
    if b"\xff\xd9" not in data[-64:]:  # the end marker; libjpeg would make up the rest
        raise ValueError("the compressed image is cut short")
    values = decode(data).reshape(shape).astype(dtype, copy=False)
    if pixels.signed and (unused := pixels.bits_allocated - bits) > 0:
        return (values << unused) >> unused  # the sign is the codestream's top bit, whatever BitsStored says
    return values


def _jpeg2000_header(data: bytes) -> tuple[tuple[int, int], int]:
    """The codestream's shape, and the bits of a sample."""
    width, height, left, top, depth = struct.unpack_from(">4I18xB", data, data.index(b"\xff\x4f\xff\x51") + 8)
    return (height - top, width - left), (depth & 0x7F) + 1


def _jpeg_shape(data: bytes) -> tuple[int, int]:
    start = 2
    while True:
        marker, length, _, height, width = struct.unpack_from(">HHBHH", data, start)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2, 0xFFC3, 0xFFF7):  # the kinds of start-of-frame segment
            return height, width
        start += 1 if marker == 0xFFFF else 2 + length


def _keep_stored_bits(values: np.ndarray, pixels: Pixels) -> np.ndarray:
    """The unused high bits may hold an overlay, or lack a negative value's sign."""
    unused = pixels.bits_allocated - pixels.bits_stored
    if not unused:
        return values
    return (values << unused) >> unused if pixels.signed else values & (1 << pixels.bits_stored) - 1


def _is_wrapped(values: np.ndarray) -> bool:
    """Padding reaches the border of an image. Metal on an extended scale, and a label, do not fill its corners."""
    return bool((values[:: len(values) - 1 or 1, :: values.shape[1] - 1 or 1] >= _WRAPPED).any())


def _pad_with_air(values: np.ndarray, frame: DicomFrame) -> np.ndarray:
    """Padding that is marked by a value at the top of the range would otherwise be read as metal."""
    if not frame.slope > 0:
        return values
    ranges = [(_WRAPPED, 2**16 - 1)] if values.dtype == np.uint16 and frame.slope >= 1 and _is_wrapped(values) else []
    if frame.pixels.padding:
        ends = np.array(frame.pixels.padding).astype(values.dtype).tolist()
        ranges += [(min(ends), max(ends))] * (max(ends) * frame.slope + frame.intercept >= _TOP_HU)
    air = max(round((AIR_HU - frame.intercept) / frame.slope), np.iinfo(values.dtype).min)
    for low, high in ranges:
        if values.max() >= low:
            values = np.where((values >= low) & (values <= high), np.array(air).astype(values.dtype), values)
    return values
