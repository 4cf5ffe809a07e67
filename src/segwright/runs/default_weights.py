"""Get the pretrained encoder's weights for a new run, without letting a bad connection hold it up."""

import math
import time
from contextlib import suppress
from threading import Event, Thread

from segwright.logs import log
from segwright.networks.resnet import IMAGENET, ResNet18

_ANSWER_SECONDS = 3.0
_MAX_DOWNLOAD_FRACTION = 0.3  # of the time that is left


def fetch_default_weights(deadline: float) -> bool:
    """Return whether the weights are on this machine, after downloading them if that is possible in good time."""
    import huggingface_hub

    repository, _, revision = IMAGENET.partition("@")
    if isinstance(huggingface_hub.try_to_load_from_cache(repository, "model.safetensors", revision=revision), str):
        return True
    url = huggingface_hub.hf_hub_url(repository, "model.safetensors", revision=revision)
    answered = Event()
    arrived = Event()

    def download() -> None:
        with suppress(Exception):  # the exception types depend on the hub's HTTP library
            huggingface_hub.get_hf_file_metadata(url, timeout=_ANSWER_SECONDS)
            answered.set()
            log.info("Downloading ImageNet's weights, 47 MB, once: %s. None of your data is sent.", repository)
            ResNet18().fetch_weights()
            arrived.set()

    thread = Thread(target=download, daemon=True)  # it goes on beside the training, for the next run
    thread.start()
    thread.join(_ANSWER_SECONDS)
    if answered.is_set():
        thread.join(_MAX_DOWNLOAD_FRACTION * (deadline - time.monotonic()) if deadline < math.inf else None)
    if not arrived.is_set():
        cause = "did not arrive in time" if answered.is_set() else "are not here, and Hugging Face cannot be reached"
        log.warning(
            "ImageNet's weights %s, so the network trains from scratch. See 'Pretrained weights' in the manual.", cause
        )
        return False
    return True
