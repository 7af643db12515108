"""The languages other than MLIR that a source may be in. `language.py` says what one is, and how to add one."""

from workers.spec.languages.cuda import Cuda
from workers.spec.languages.language import Language
from workers.spec.languages.triton import Triton

__all__ = ["LANGUAGES", "Language"]

LANGUAGES: dict[str, type[Language]] = {each.model_fields["name"].default: each for each in (Cuda, Triton)}
