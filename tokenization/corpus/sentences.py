"""Where text may be cut."""

import sentencex


def sentence_ends(text: str) -> list[int]:
    """The offset just past each sentence but the last, before the space that follows it.

    The English rules know every script's full stop. Only their abbreviations are English.
    """
    sentences = sentencex.get_sentence_boundaries("en", text)[:-1]
    return [sentence["start_index"] + len(sentence["text"].rstrip()) for sentence in sentences]
