"""The fine-tuning tasks. Each file here is the task of its name, and holds its `TaskReader` and its `Task`.

The reader turns rows into examples. The task encodes those as token ids, and decodes and scores the model's logits,
which it gets as NumPy arrays. Neither calls a model.
"""

import pkgutil

TASK_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
