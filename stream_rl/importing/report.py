"""What an import did, and why it could not use the rest."""

import msgspec

from stream_rl.runtime.errors import kind_of

_MOST_CAUSES = 20


class Refusal(msgspec.Struct):
    cause: str
    first: str
    """The first such row's place, with its own cause."""
    rows: int = 0


class Report(msgspec.Struct):
    source: str
    """What `retract` calls the feedback that had no source of its own."""
    rows: int = 0
    conversations: int = 0
    """With the next two, what was published."""
    replies: int = 0
    feedback: int = 0
    already_there: int = 0
    """With the next two, how many rows added nothing."""
    erased: int = 0
    refused: int = 0
    causes: list[Refusal] = []

    def refuse(self, message: str, cause: str) -> None:
        """Causes that differ only in their numbers and quotations are one."""
        found = next((one for one in self.causes if kind_of(one.cause) == kind_of(cause)), None)
        if found is None and len(self.causes) <= _MOST_CAUSES:
            texts = cause if len(self.causes) < _MOST_CAUSES else "other causes", message
            cause, message = (text[:1000].encode(errors="replace").decode() for text in texts)
            self.causes.append(Refusal(cause, message))
        (found or self.causes[-1]).rows += 1
        self.refused += 1
