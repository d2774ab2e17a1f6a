"""The bodies that Text Embeddings Inference's, the Hub's and OpenAI's clients send."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt

from tokenization.tables.json_rows import without_half_pairs

from .limits import LONGEST_TARGET

Text = Annotated[str, AfterValidator(without_half_pairs)]
# One fault is enough: a body could hold a million.
Texts = Annotated[list[Text], Field(fail_fast=True)]
Ids = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]
Sequence = Annotated[Texts, Field(min_length=1, max_length=2)]


def listed(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


class Body(BaseModel):
    @property
    def batch(self) -> list[Any]:
        return listed(self.__dict__["inputs"])


class Truncating(Body):
    truncate: bool | None = None
    truncation_direction: Literal["Right", "right"] = "Right"


class Predict(Truncating):
    inputs: Text | Sequence | Annotated[list[Sequence], Field(fail_fast=True)] = Field(
        description="A text; a pair, as [text, text]; or a batch, as [[text], [text, text], ...]."
    )
    raw_scores: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and all(isinstance(item, list) for item in self.inputs)

    @property
    def batch(self) -> list[Any]:
        return listed(self.inputs) if self.is_batch else [listed(self.inputs)]


class Rerank(Truncating):
    query: Text
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False

    @property
    def batch(self) -> list[Any]:
        return self.texts


class Embedding(Truncating):
    normalize: bool = True
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: None = None


class Embed(Embedding):
    inputs: Text | Annotated[list[Text | Ids], Field(fail_fast=True)] | Ids

    @property
    def batch(self) -> list[Any]:
        return [self.inputs] if self.inputs and isinstance(self.inputs[0], int) else listed(self.inputs)


class OpenAIEmbed(Embedding):
    input: Text | Texts = Field(description="Texts. Token ids would be those of OpenAI's tokenizer.")
    encoding_format: Literal["float", "base64"] | None = None

    @property
    def batch(self) -> list[Any]:
        return listed(self.input)


class Tokenize(Body):
    inputs: Text | Texts
    add_special_tokens: bool = True


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # One that was passed over would change the answer unseen.

    top_k: int | None = Field(default=None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    ignore_labels: Texts = []
    handle_impossible_answer: bool | None = None
    targets: Annotated[list[Annotated[Text, Field(max_length=LONGEST_TARGET)]], Field(fail_fast=True)] = []
    truncation: bool | None = None


class Infer(Embedding):
    inputs: Text | dict[str, Any] | list[Any]
    parameters: Parameters | None = None
    encoding_format: Literal["float"] = "float"
