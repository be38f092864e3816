"""What the images of a group from outside must be like. This blocks, and raises ValueError."""

from rolloutd.core import images, packing
from rolloutd.core.parts import check_pixels
from rolloutd.core.sequence import own_prompt, wire_sequences
from rolloutd.model.vision import Vision
from rolloutd.v1 import rollout_pb2 as pb


def has_images(group: pb.Group) -> bool:
    for rollout in group.rollouts:
        if rollout.images or rollout.image_digests:
            return True
        if (sequences := rollout.sequences) and any(one.image_digests for one in sequences):
            return True
    return bool(group.images)


def check_images(group: pb.Group, vision: Vision) -> None:
    vision.check_it_sees()
    shared, of_prompt = _checked(list(group.images)), [image.data for image in group.images]
    for place, rollout in enumerate(group.rollouts):
        try:
            known = shared | _checked(list(rollout.images))
            for one in wire_sequences(rollout):
                if unknown := [digest for digest in one.image_digests if digest not in known]:
                    raise ValueError(f"there is no image {unknown[0]!r:.70}")
                own = [known[digest] for digest in one.image_digests]
                ids = packing.unpack_ids((own_prompt(one) or group.prompt_ids) + one.response_ids)
                vision.collapse(ids.tolist(), own if own_prompt(one) else of_prompt + own)
        except ValueError as error:
            raise ValueError(f"rollout {place}: {error}") from None


def _checked(given: list[pb.Image]) -> dict[str, bytes]:
    check_pixels(image.data for image in given)
    if any(image.digest != images.digest_of(image.data) for image in given):
        raise ValueError("an image's digest must be the SHA-256 of its data, in hex")
    return images.by_digest(given)
