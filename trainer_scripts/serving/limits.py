"""What a request may ask, and how it is refused."""

LARGEST_BODY, LARGEST_OPENAI_BODY = 2_000_000, 8_000_000  # LangChain sends a thousand passages at once.
MOST_IN_FLIGHT = 512  # As in Text Embeddings Inference.
MOST_WHOLE_CHARACTERS = 200_000  # In a request whose texts are read to their end.
MOST_CANDIDATES, LONGEST_TARGET, MOST_MASKED_PIECES = 100, 64, 256
# For a client to send its headers, to send its body, and to take its answer.
CLIENT_SECONDS = 30
SHUTDOWN_SECONDS = 15

# Text Embeddings Inference's, where it has one. Any other is a failed validation.
ERROR_TYPES = {400: "Empty", 401: "Unauthorized", 424: "Backend", 429: "Overloaded"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind or ERROR_TYPES.get(status, "Validation")


def check_count(count: int, most: int, what: str = "inputs") -> None:
    if not count:
        raise Refusal(400, f"There are no {what}. Send at least one.")
    if count > most:
        raise Refusal(413, f"There are {count:,} {what}, and a request takes {most:,}. Send several requests.")


def check_characters(count: int) -> None:
    if count > MOST_WHOLE_CHARACTERS:
        raise Refusal(413, f"The texts have over {MOST_WHOLE_CHARACTERS:,} characters, the limit here. Split them.")
