"""This collaborator holds a sequence back until its images are encoded, and keeps their features until their use."""

from typing import NamedTuple

import numpy as np

from compile_engine.metadata.plan import ImageTokens
from compile_engine.scheduler.images import EncoderCache, PromptImage
from compile_engine.scheduler.sequence import SequenceState

_ENCODER_SHARE = 0.25  # of a step's token budget: what the vision encoder gets beside a full step


class EncoderTask(NamedTuple):
    """A task is the image that a waiting sequence needs next."""

    sequence: SequenceState
    image: PromptImage
    features: dict[bytes, np.ndarray]  # those that the sequence holds, which the result joins


class EncoderInputs:
    def __init__(self, cache: EncoderCache, step_tokens: int) -> None:
        self.cache = cache
        self.task: EncoderTask | None = None  # what the encoder should work on after the last step that was scheduled
        self.spare_tokens = 0  # of that step's budget
        self._step_tokens = step_tokens
        self._features: dict[SequenceState, dict[bytes, np.ndarray]] = {}

    @property
    def budget(self) -> float:
        """Returns for how many tokens' time the encoder may work before the next step."""
        return max(self.spare_tokens, _ENCODER_SHARE * self._step_tokens)

    def has_features(self, sequence: SequenceState, start: int) -> bool:
        """Tells whether all images from the token `start` on are encoded, and else asks for the first that is not."""
        assert sequence.images
        features = self._features.setdefault(sequence, {})
        for image in sequence.images.images:
            if image.positions[-1] < start or image.key in features:
                continue
            cached = self.cache.get(image.key)
            if cached is None:
                self.task = self.task or EncoderTask(sequence, image, features)
                return False
            features[image.key] = cached
        return True

    def take_features(self, sequence: SequenceState, start: int, end: int) -> ImageTokens:
        """Returns what the images do to the tokens [start, end). After the last of them, it lets the features go."""
        assert sequence.images
        tokens = sequence.images.of_chunk(start, end, self._features[sequence])
        if end >= sequence.images.end:
            self.release(sequence)
        return tokens

    def release(self, sequence: SequenceState) -> None:
        self._features.pop(sequence, None)
