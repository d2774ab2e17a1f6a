"""What a request may ask, and how it is refused."""

LARGEST_BODY, MOST_INPUTS, MOST_IN_FLIGHT = 2_000_000, 32, 512
MOST_WHOLE_CHARACTERS = 200_000  # In a request whose texts are read to their end.
MOST_CANDIDATES, LONGEST_TARGET = 100, 64
BODY_SECONDS = 30

# Text Embeddings Inference's, where it has one. Any other is a failed validation.
ERROR_TYPES = {400: "Empty", 401: "Unauthorized", 424: "Backend", 429: "Overloaded"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind or ERROR_TYPES.get(status, "Validation")


def check_count(count: int, what: str = "inputs") -> None:
    if not count:
        raise Refusal(400, f"There are no {what}. Send at least one.")
    if count > MOST_INPUTS:
        raise Refusal(413, f"There are {count:,} {what}, and a request takes {MOST_INPUTS}. Send several requests.")


def check_characters(count: int) -> None:
    if count > MOST_WHOLE_CHARACTERS:
        raise Refusal(413, f"The texts have over {MOST_WHOLE_CHARACTERS:,} characters, the limit here. Split them.")
