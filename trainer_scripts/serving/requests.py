"""The bodies that Text Embeddings Inference's, the Hub's and OpenAI's clients send."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from ..files.json_rows import without_half_pairs
from .limits import LONGEST_TARGET, Refusal

Text = Annotated[str, AfterValidator(without_half_pairs)]
# One fault is enough: a body could hold a million.
Texts = Annotated[list[Text], Field(fail_fast=True)]
Ids = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]
TextOrPair = Annotated[Texts, Field(min_length=1, max_length=2)]
# Clients send these to choose a model, to name their user and to wait for a model that loads.
WITHOUT_EFFECT = {"model", "user", "options"}


def _refuse_ids(inputs: Any) -> Any:
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], int | list):
        raise Refusal(
            422,
            "input holds token ids, which would be those of OpenAI's tokenizer. Send texts: in LangChain, give "
            "OpenAIEmbeddings check_embedding_ctx_length=False.",
        )
    return inputs


def parsed(kind: type["Body"], content: bytes, path: str) -> "Body":
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Refusal(400, "The body is no JSON object. Send one.", "Validation")
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        field = ".".join(map(str, fault["loc"][: 2 if fault["loc"][0] == "parameters" else 1]))
        shapes = " A pair is [text, text], and a batch [[text], [text, text]]." if path == "/predict" else ""
        raise Refusal(422, f"{field[:80]}: {fault['msg']}.{shapes} See /docs.") from None
    for name, value in fields.items():
        # An option that was passed over would change the answer unseen.
        if name not in kind.model_fields and name not in WITHOUT_EFFECT and value is not None:
            raise Refusal(422, f"{name[:80]!a} is no option of {path}, which takes {', '.join(kind.model_fields)}.")
    return body


def listed(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


class Body(BaseModel):
    @property
    def batch(self) -> list[Any]:
        return listed(self.__dict__["inputs"])


class Truncating(Body):
    truncate: bool | None = Field(default=None, description="If false, a text that is too long is refused.")
    truncation_direction: Literal["Right", "right", "Left", "left"] | None = None

    @property
    def may_truncate(self) -> bool:
        return self.truncate is not False


class Predict(Truncating):
    inputs: Text | TextOrPair | Annotated[list[TextOrPair], Field(fail_fast=True)] = Field(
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


class VectorOptions(Truncating):
    normalize: bool = True
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: str | None = None


class Embed(VectorOptions):
    inputs: Text | Annotated[list[Text | Ids], Field(fail_fast=True)] | Ids

    @property
    def batch(self) -> list[Any]:
        return [self.inputs] if self.inputs and isinstance(self.inputs[0], int) else listed(self.inputs)


class OpenAIEmbed(VectorOptions):
    input: Annotated[Text | Texts, BeforeValidator(_refuse_ids)]
    encoding_format: Literal["float", "base64"] | None = None

    @property
    def batch(self) -> list[Any]:
        return listed(self.input)


class Compared(BaseModel):
    source_sentence: Text
    sentences: Annotated[Texts, Field(min_length=1)]


class Similarity(Body):
    inputs: Compared
    parameters: VectorOptions | None = None

    @property
    def batch(self) -> list[Any]:
        return [self.inputs.source_sentence, *self.inputs.sentences]


class Tokenize(Body):
    inputs: Text | Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # One that was passed over would change the answer unseen.

    top_k: int | None = Field(default=None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None
    aggregation_strategy: str | None = None
    ignore_labels: Texts = []
    handle_impossible_answer: bool | None = None
    targets: Annotated[list[Annotated[Text, Field(max_length=LONGEST_TARGET)]], Field(fail_fast=True)] = []
    truncation: bool | None = None


class Infer(VectorOptions):
    inputs: Text | dict[str, Any] | list[Any]
    parameters: Parameters | None = None
    encoding_format: Literal["float"] = "float"
    raw_scores: bool = False

    @property
    def batch(self) -> list[Any]:
        if isinstance(self.inputs, dict) and "source_sentence" in self.inputs:  # The Hub's `sentence_similarity`.
            return [self.inputs["source_sentence"], *listed(self.inputs.get("sentences"))]
        return super().batch

    @property
    def may_truncate(self) -> bool:
        return super().may_truncate and not (self.parameters and self.parameters.truncation is False)

    def asked(self) -> set[str]:
        """The names of the options that were sent with a value."""
        own = self.model_dump(include={"normalize", "dimensions", "prompt_name"}, exclude_unset=True, exclude_none=True)
        own |= self.model_dump(include={"raw_scores"}, exclude_defaults=True)
        return {*own, *(self.parameters or Parameters()).model_dump(exclude_defaults=True)} - {"truncation"}

    def check_asks_only(self, *applied: str) -> None:
        if others := sorted(self.asked() - set(applied)):
            raise Refusal(422, f"{others[0]} has no meaning for this model and input. Leave it out.")
