"""Loads the model that `algorithm.teacher` names, and refuses one that would misread the student's tokens."""

import functools

from stream_rl.model.hub import fetch_model
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.loading import load_model, load_tokenizer
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.storage import checksum


@functools.cache
def digest_of_teacher(name: str) -> str:
    """Of its weights, wherever they lie. A process loads them once, so the first answer stands."""
    files = sorted(fetch_model(name, key="algorithm.teacher").glob("*.safetensors"))
    return checksum("".join(map(checksum, files)).encode())[:12]


def load_teacher(name: str, student_name: str, student: LanguageModel) -> LanguageModel:
    """A teacher may know further tokens, since the student never draws those."""
    folder = fetch_model(name, key="algorithm.teacher")
    ours, theirs = (load_tokenizer(one).get_vocab() for one in (fetch_model(student_name), folder))
    if differing := [token for token, id in ours.items() if theirs.get(token) != id]:
        raise InputError(
            f"algorithm.teacher {name} has another tokenizer than model.name: {len(differing):,} of {len(ours):,} "
            "tokens are missing or have another id. A teacher grades the student's own tokens, so take one of its "
            "family, or have this one write data.demonstrations."
        )
    teacher = LanguageModel(load_model(folder, "float32").requires_grad_(False))
    if teacher.vocabulary < student.vocabulary:
        raise InputError(
            f"algorithm.teacher {name} has embeddings for {teacher.vocabulary:,} tokens, and the student can draw "
            f"{student.vocabulary:,}."
        )
    return teacher
