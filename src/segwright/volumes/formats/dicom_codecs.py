"""A pydicom decoder plug-in for the JPEG family, through imagecodecs.

pydicom's own plug-ins for lossless JPEG and JPEG-LS need further packages, one of them under the GPL.
"""

from functools import cache

from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner, get_decoder

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_END_OF_IMAGE = b"\xff\xd9"
DECODER_DEPENDENCIES = dict.fromkeys(
    [*_JPEG, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes], ("imagecodecs",)
)


@cache
def find_decoder(syntax: uid.UID) -> Decoder:
    """Return the decoder of a transfer syntax. pydicom's shared decoders are left as they are."""
    if not is_available(syntax):
        return get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    """Return whether this plug-in decodes a transfer syntax. pydicom calls it by this name."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    """Return one frame's stored values, with the colours of a pixel side by side."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG:
        if _END_OF_IMAGE not in encoded:  # libjpeg would fill in the rest
            raise ValueError("a frame is cut short")
        space = "RGB" if runner.samples_per_pixel == 3 else None  # the same on both sides: pydicom converts colours
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(encoded)
    else:
        frame = imagecodecs.jpeg2k_decode(encoded)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return frame.astype(runner.pixel_dtype).tobytes()
