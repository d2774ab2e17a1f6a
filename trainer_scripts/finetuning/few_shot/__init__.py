"""Few-shot training: a classifier whose head already works before the first step, so that few rows are enough.

`choose_method` is the one way in. What it returns takes the run's model and rows, and hands them back ready for
plain training. A few-shot method does that in three steps:

1. It adds the labels' names to the rows, as examples of their classes (method.py, label_words.py).
2. It makes the model put what it sees in a text at the first token, where any classifier reads it. An embedder gets a
   layer that pools (embedder.py), and a masked-LM model a template with a `<mask>` (masked_lm.py, template.py).
3. It fits a linear classifier to those frozen states, and makes that the head (readout.py).

The run then trains the encoder's layers alone, briefly, and scores and saves an ordinary classifier.
"""

from .choice import choose_method

__all__ = ["choose_method"]
