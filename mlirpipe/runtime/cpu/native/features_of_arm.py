"""How a library for C tests an AArch64 CPU."""

from mlirpipe.runtime.cpu.architectures import HWCAP_WORDS
from mlirpipe.runtime.cpu.native.language import Word, c

_FIRST, _SECOND = HWCAP_WORDS


def has_features(masks: Word) -> Word:
    return (
        c.getauxval(_FIRST) & masks[0] == masks[0] and c.getauxval(_SECOND) & masks[1] == masks[1]
    )
