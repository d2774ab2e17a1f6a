"""What the user has asked of a fine-tuning run."""

from dataclasses import dataclass

from tokenization.errors import InputError

from ..settings import SHORTEST_TASK_INPUT


@dataclass(frozen=True)
class FinetuneSettings:
    """As they were given, with None for those left out. A run's record stores them under these names."""

    task: str
    epochs: int | None
    batch_size: int | None
    max_length: int | None
    lora: bool
    seed: int | None
    save_as: str | None
    windows: bool
    calibrate: bool
    few_shot: bool
    template: str | None
    label_words: list[str] | None

    def __post_init__(self) -> None:
        if self.max_length and self.max_length < SHORTEST_TASK_INPUT:
            raise InputError(f"`max_length` is {self.max_length}. Give at least {SHORTEST_TASK_INPUT}.")
        if self.few_shot and (self.task != "classify" or self.lora):
            raise InputError("`few_shot` is for the task classify, without `lora`. Leave one out.")
        if (self.template or self.label_words) and not self.few_shot:
            raise InputError("`template` and `label_words` are for `few_shot`. Add that, or leave them out.")
        if self.calibrate and self.task not in ("classify", "choice"):
            raise InputError(
                f"`calibrate` is for the tasks classify and choice, and this is {self.task}. Leave it out."
            )
