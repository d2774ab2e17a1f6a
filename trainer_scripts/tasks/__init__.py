"""The fine-tuning tasks. Each file here is the task of its name, and holds one subclass of `shared.task.Task`.

A task reads its rows, encodes them as token ids, and decodes and scores the model's logits, which it gets as NumPy
arrays. It never calls a model, and no other code asks for its name.
"""

import pkgutil

TASK_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
