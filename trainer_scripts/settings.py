"""Every setting of every command and function, with its type, its default and its help.

declarations.py says how these become keywords and flags. In a help text, `name` is shown as that setting's flag.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal

from tokenization.errors import InputError
from tokenization.model_files import HubName

from .declarations import Kind, Settings, arguments, keywords, setting

MOST_INPUTS = 2048  # In one request to the server, as in OpenAI's API.


def whole_number(lowest: int, highest: int = 2**32 - 1) -> Kind:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
            raise InputError(f"`{name}` is {value!r}. Give a whole number from {lowest} to {highest:,}.")
        return int(value)

    return Kind("N", check, int)


def _above_zero(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"`{name}` is {value!r}. Give a number above zero.")
    return float(value)


def _probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"`{name}` is {value!r}. Give a probability from 0 to 1, such as 0.5.")
    return float(value)


def _path(name: str, value: Any) -> str:
    """A path or a Hub name. No shell has expanded its ~ in Python, or after --out=."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"`{name}` is of type {type(value).__name__}. Give a path.")
    return str(os.path.expanduser(value))  # noqa: PTH111 (Path would drop the ./ that tells a folder from a Hub name)


def _model_name(name: str, value: Any) -> str:
    if isinstance(value, HubName):
        return value
    path = _path(name, value)
    return path if Path(path).is_dir() else HubName(path)


def _strings(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return [str(value)] if isinstance(value, str | int) else list(map(str, value))


def _label_columns(name: str, value: Any) -> list[str]:
    columns = _strings(name, value)
    if len(set(columns)) < len(columns):
        raise InputError("`label` takes the names of columns, each once. Put the labels themselves in the rows.")
    return columns


Count = Annotated[int, whole_number(1)]
BlockLength = Annotated[int, whole_number(6)]  # <s>, </s> and the four bytes that one character may need.
Minutes = Annotated[float, Kind("M", _above_zero, float)]
# These three are a str or an os.PathLike, and the first two may be a name on the Hub.
ModelName = Annotated[Any, Kind("MODEL", _model_name)]
TokenizerName = Annotated[Any, Kind("TOKENIZER", _model_name)]
Folder = Annotated[Any, Kind("DIR", _path)]
RowSource = Annotated[Any, Kind("FILE")]  # A path, a name on the Hub, or rows in memory.
Column = Annotated[str, Kind("COLUMN", lambda name, value: str(value))]
Precision = Literal["fp32", "bf16", "int16", "int8"]
ModelType = Literal["roberta-repro", "roberta"]

# Settings that several commands share.


@keywords
class TextColumn(Settings):
    text: Column | None = setting(
        "The column with the text, the words or the question: its name, or its number from 1. Default: the obvious "
        "one.",
        None,
    )
    encoding: str | None = setting(
        "The encoding of files that have no byte order mark, such as cp1252. Default: UTF-8.", None
    )


@keywords
class InputColumns(TextColumn):
    text_pair: Column | None = setting("The column with the second text, or with the context of a question.", None)
    choices: Annotated[Sequence[str], Kind("COLUMN", _strings, several="words")] | None = setting(
        "A column for each choice, or one column that holds a list of them.", None
    )


@keywords
class LabelColumns(InputColumns):
    label: Annotated[Sequence[str], Kind("COLUMN", _label_columns, several="flags")] | None = setting(
        "The column with the label. Give several for columns of 1 and 0. Default: the obvious one.", None
    )
    labels: Annotated[Sequence[str], Kind("NAME", _strings, several="words")] | None = setting(
        "The names that the labels 0, 1 and so on stand for.", None
    )


@keywords
class ClassNames(Settings):
    labels_from: Annotated[Any, Kind("FILE", _path)] = setting(
        "A file with a class on each line, in place of `labels`: its label, or label=words that describe it.", None
    )

    def __post_init__(self) -> None:
        if self.labels_from is not None:
            if getattr(self, "labels", None):
                raise InputError("Give only one of `labels` and `labels_from`.")
            from .files.class_names import read_class_names  # Few commands need it, and it is slow to import.

            labels, words = read_class_names(_path("labels_from", self.labels_from), getattr(self, "encoding", None))
            given = _strings("label_words", getattr(self, "label_words", None) or [])
            for name, value in [("labels", labels), ("label_words", [*words, *given] or None), ("labels_from", None)]:
                object.__setattr__(self, name, value)
        super().__post_init__()


@keywords
class WindowSettings(Settings):
    windows: bool = setting(
        "Read a long text whole, in overlapping windows whose results are pooled, instead of truncating it.", False
    )


@keywords
class Threshold(Settings):
    threshold: Annotated[float, Kind("P", _probability, float)] | None = setting(
        "For classify: give no label whose probability is below this. Default: 0, or 0.5 if a row may have several.",
        None,
    )


@keywords
class Device(Settings):
    device: str | None = setting("Such as cpu, cuda, cuda:1 or mps. Default: the accelerator, if there is one.", None)


@keywords
class Revision(Settings):
    revision: Annotated[str, Kind("COMMIT")] | None = setting(
        "The commit, branch or tag of a model on the Hub. Default: the latest.", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.revision is None:
            return
        roles = [role for role in ("model", "start_from", "tokenizer", "extend") if getattr(self, role, None)]
        name = getattr(self, roles[0]) if roles else None
        if not isinstance(name, HubName):
            raise InputError("`revision` is for a model on the Hub, and none is named. Leave it out.")
        if name.revision != self.revision:
            object.__setattr__(self, roles[0], HubName(name, self.revision))


@arguments
class CorpusSettings(TextColumn):
    corpus: Annotated[Sequence[Any], Kind("CORPUS", several="args")] = setting(
        "Files, folders, quoted globs or Hub data sets (owner/name[:configuration]). In Python, also a list of texts, "
        "a DataFrame or a Dataset.",
        (),
    )
    _: KW_ONLY
    out: Folder = setting("A new or empty folder for the result.")
    document: Literal["file", "line", "blank-line"] | None = setting(
        "What makes a document. Default: a file, or a row of a table.", None
    )


@keywords
class PackingSettings(Settings):
    packing: Literal["full", "doc"] | None = setting(
        "Whether a block may run on into the next document (full, the default) or not (doc).", None
    )


@keywords
class Budget(Settings):
    steps: Count | None = setting("Train for this many optimizer steps.", None)
    minutes: Minutes | None = setting("Train for this long, counted across resumes.", None)


@keywords
class TrainingSettings(Device, Revision):
    out: Folder = setting("The folder for the model. If it holds this run unfinished, the run is resumed.")
    batch_size: Count | None = setting(
        "The sequences in one step, over all processes. Default: as the run prints.", None
    )
    seed: Annotated[int, whole_number(0)] = setting("The seed of all that is random in the run.", 0)
    save_as: ModelType | None = setting(
        "The model type to save. A plain roberta loads without this package. Default: roberta-repro, but a shrunk "
        "model takes after its teacher.",
        None,
    )
    push_to_hub: Annotated[str, Kind("REPO")] | None = setting(
        "Upload the finished model to this repository of the Hub. It must be private, unless hub_private_repo is "
        "false.",
        None,
    )
    precision: Literal["fp32", "bf16", "int16"] | None = setting(
        "The precision to train in. Default: bf16 where the hardware has it, or else int16 where that is faster.",
        None,
    )
    training_arguments: Annotated[Any, Kind("", several="kwargs")] = setting(
        "Fields of Transformers' TrainingArguments, such as `learning_rate` or `report_to`.", None
    )


# The settings of each command.


@keywords
class TokenizerSettings(CorpusSettings, Revision):
    vocab_size: Count | None = setting(
        "The number of tokens in all. Default: those that the text uses enough, up to 50,265, or 8,000 more than the "
        "tokenizer to `extend` has.",
        None,
    )
    extend: TokenizerName | None = setting("Learn new merges on top of this tokenizer, and keep all its ids.", None)


@keywords
class PrepareSettings(CorpusSettings, PackingSettings, Revision):
    tokenizer: TokenizerName = setting("The folder or the Hub name of a tokenizer or a model.")
    max_length: BlockLength = setting("The most tokens in a block.", 512)


@keywords
class PretrainSettings(Budget, TrainingSettings, CorpusSettings, PackingSettings):
    size: Literal["tiny", "small", "medium", "base", "large"] | None = setting(
        "The size of a new model. Default: what the device, time and text allow, or base for the paper's recipe.", None
    )
    start_from: ModelName | None = setting("Train this model further, instead of a new one.", None)
    fit_vocabulary: bool = setting(
        "With `start_from`: drop the tokens that the text lacks, and learn the text's own.", False
    )
    recipe: Literal["fast", "paper"] = setting(
        "The hyperparameters: ours, for minutes or hours on one machine, or those of the paper.", "fast"
    )
    tokenizer: TokenizerName | None = setting("Use this tokenizer instead of training one.", None)
    vocab_size: Count | None = setting(
        "The number of tokens in a new tokenizer. Default: those that the text uses enough, up to the recipe's number.",
        None,
    )
    max_length: BlockLength | None = setting("The most tokens in a block. Default: the recipe's.", None)
    masking: Literal["token", "word", "span"] = setting(
        "Whether single tokens, whole words or spans of words are masked.", "token"
    )
    save_every: Count | None = setting("The steps between two checkpoints. Default: every ten minutes.", None)
    dry_run: bool = setting("Prepare the data, time a few steps and report the plan, without training.", False)

    def check(self) -> None:
        for one, other in [("size", "start_from"), ("tokenizer", "vocab_size"), ("tokenizer", "fit_vocabulary")]:
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"Give only one of `{one}` and `{other}`.")
        if self.fit_vocabulary and not self.start_from:
            raise InputError(
                "`fit_vocabulary` is for `start_from`. A new model learns its own anyway, so leave it out."
            )


@arguments
class FinetuneSettings(ClassNames, WindowSettings, LabelColumns, TrainingSettings):
    model: ModelName = setting("The folder or the Hub name of the model to start from.")
    _: KW_ONLY
    task: Annotated[str, Kind("TASK")] = setting(
        "What the model learns: a class (classify), a number (regress), a tag for each word (tag), an answer within a "
        "text (qa) or the right one of several texts (choice).",
    )
    train: Annotated[Any, Kind("FILE", several="words")] = setting(
        "Labelled rows, in one file or several: CSV, TSV, Excel, JSON, JSON Lines, Parquet, CoNLL or a Hub data set "
        "(owner/name[:configuration][@split]). For classify, some may have no label yet. In Python, also a "
        "list of mappings, a DataFrame or a Dataset. Default: "
        "none, to classify by the names in `labels` alone.",
        None,
    )
    eval: RowSource = setting(
        "Labelled rows to score the model on. Default: a tenth of `train` is held out, or few rows are "
        "cross-validated.",
        None,
    )
    labels: Annotated[Sequence[str], Kind("NAME", _strings, several="words")] | None = setting(
        "The names of the classes. In the files, the labels 0, 1 and so on stand for them. A class may have no rows.",
        None,
    )
    epochs: Count | None = setting(
        "Passes over the training rows. Default: by the size of the data and of the model.", None
    )
    max_length: Annotated[int, whole_number(16)] | None = setting(
        "The most tokens in an input. Default: the model's limit.", None
    )
    multi_label: bool | None = setting(
        "Whether a row may have several labels, as in a|b. Default: what the file shows.", None
    )
    lora: bool = setting("Train low-rank adapters, and merge them into the result.", False)
    calibrate: bool | None = setting(
        "Fit the probabilities to how often the scored rows are right. That changes no label. Default: yes.", None
    )
    class_weights: Literal["balanced", "none"] = setting(
        "For classify: whether every class counts as equally likely (balanced), or as in the rows (none).", "none"
    )
    few_shot: bool | None = setting(
        "Start the classifier from the labels' names and from what the model already sees in the rows. Default: for a "
        "sentence embedder, and on few rows for a masked-LM model of base size or more.",
        None,
    )
    template: Annotated[str, Kind("TEXT")] | None = setting(
        'For `few_shot` with a masked-LM model, such as "This is <mask>: {text}". Default: the best of several.', None
    )
    label_words: Annotated[Any, Kind("LABEL=WORD", _strings, several="words")] = setting(
        "For `few_shot`, a word or a description for each label. In Python, a dict. Default: the labels' own names.",
        None,
    )

    def check(self) -> None:
        if self.train is None and not self.labels:
            raise InputError("Give labelled rows with `train` or, to classify without any, the classes with `labels`.")
        if self.train is None and len(self.labels or []) == 1:
            raise InputError(
                f"`labels` is {self.labels!r:.80}. Give two or more different names, each as an argument of its own, "
                "and not a file."
            )
        if self.few_shot is False and (asked := self.asks_for_few_shot()):
            raise InputError(f"{asked} is for few-shot training, and `few_shot`=False turns that off. Leave one out.")

    def asks_for_few_shot(self) -> str | None:
        """The setting that does so, if any, to open a message with."""
        names = [f"`{name}`" for name in ("few_shot", "template", "label_words") if getattr(self, name)]
        return "`labels` without `train`" if self.train is None else next(iter(names), None)


@arguments
class ShrinkSettings(Budget, LabelColumns, TrainingSettings):
    model: ModelName = setting("The folder or the Hub name of the teacher.")
    texts: Annotated[Any, Kind("TEXTS")] = setting(
        "Texts without labels: a line each, a table, a folder or quoted glob of those, or a Hub data set. In Python, "
        "also a list, a DataFrame or a Dataset.",
    )
    _: KW_ONLY
    layers: Count | None = setting(
        "The student's layers. Default: half of the teacher's, or all with `trim_vocabulary` alone.", None
    )
    student: ModelName | None = setting(
        "Teach this small pretrained model, instead of some of the teacher's layers. For classify and regress.", None
    )
    trim_vocabulary: bool = setting("Drop the tokens that the texts never use.", False)
    eval: RowSource = setting(
        "Labelled rows to score both models on. For an embedder, pairs with their similarity.", None
    )

    def check(self) -> None:
        if self.student and (self.layers or self.trim_vocabulary):
            raise InputError(
                "`student` is taken whole. Leave out `layers` and `trim_vocabulary`, or shrink it afterwards."
            )


@arguments
class LoadSettings(Device, Revision):
    model: ModelName = setting("The folder or the Hub name of the model.")
    _: KW_ONLY
    precision: Precision | None = setting(
        "The precision to run in. int8 is the fastest, and int16 is nearly exact. Both run on the CPU. "
        "Default: fp32, or int8 for an int8 export.",
        None,
    )


@arguments
class PredictorSettings(LoadSettings, WindowSettings):
    """Those of `from_pretrained`."""


@keywords
class Pooling(WindowSettings):
    pooling: Literal["mean", "first"] | None = setting(
        "Take the mean over all tokens, or the first token. Default: the model's own pooling, or else the mean.", None
    )
    normalize: bool = setting("Scale each vector to length 1.", False)
    prompt_name: str | None = setting(
        "Put this one of the model's own prompts, such as query, before each text. Default: its default prompt, if "
        "any.",
        None,
    )


@arguments
class EmbedderSettings(LoadSettings, Pooling):
    """Those of `from_pretrained`."""


@arguments
class RowSettings(TextColumn):
    rows: RowSource = setting(
        "A file with a text on each line, a table, a Hub data set, or - for standard input. In Python, also a "
        "DataFrame, a Dataset, or a list whose items are texts, tuples for pairs, or mappings.",
    )


@keywords
class PredictSettings(RowSettings, InputColumns, WindowSettings, Threshold):
    probabilities: bool = setting("Also give the probability of every label.", False)


@arguments
class EvaluateSettings(LabelColumns, WindowSettings, Threshold):
    rows: RowSource = setting(
        "Labelled rows, in any form that finetune trains on. For a masked-LM model, text or minimal pairs."
    )


@arguments
class LanguageSettings(TextColumn):
    rows: RowSource = setting(
        "Text, in any form that pretrain takes, or minimal pairs in the columns sentence_good and sentence_bad."
    )


@arguments
class EmbedSettings(RowSettings, Pooling):
    _: KW_ONLY
    normalize: bool | None = setting(  # type: ignore[assignment]
        "Scale each vector to length 1. Default: as the model was loaded.", None
    )


@arguments
class ReviewSettings(ClassNames, LoadSettings, TextColumn):
    model: ModelName = setting("The folder or the Hub name of a model that embeds. A sentence embedder is the best.")
    rows: Annotated[Any, Kind("TABLE")] = setting(
        "Texts, of which some, all or none have a label: a table, a text on each line, or a Hub data set. In Python, "
        "also a list, a DataFrame or a Dataset."
    )
    _: KW_ONLY
    out: Annotated[Any, Kind("FILE", _path)] = setting("A new .xlsx, .csv, .tsv, .jsonl, .json or .parquet file.")
    count: Annotated[int, whole_number(1, 2000)] = setting("The most rows to label, and the most labels to check.", 50)
    label: Annotated[Sequence[str], Kind("COLUMN", _label_columns, several="flags")] | None = setting(
        "The column with the label. Default: the one with a usual name, or else a new one.", None
    )
    labels: Annotated[Sequence[str], Kind("NAME", _strings, several="words")] | None = setting(
        "The names of the classes, with those that no row has yet.", None
    )
    label_words: Annotated[Any, Kind("LABEL=WORD", _strings, several="words")] = setting(
        "A word or a description for each label. In Python, a dict. Default: the labels' own names.", None
    )


@arguments
class FillSettings(Settings):
    text: Annotated[str, Kind("TEXT")] = setting("A text with <mask> in one place or more.")
    _: KW_ONLY
    top: Count | None = setting("How many candidates to give for each mask. Default: 5, or all the `targets`.", None)
    targets: Annotated[Sequence[str], Kind("WORD", _strings, several="words")] | None = setting(
        "Rank these words instead of the whole vocabulary.", None
    )


@keywords
class ServeSettings(Settings):
    host: str = setting("The address to listen on.", "127.0.0.1")
    port: Annotated[int, whole_number(0, 65535)] = setting("The port to listen on. 0 takes a free one.", 8080)
    max_inputs: Count = setting("The most inputs in one request.", MOST_INPUTS)
    no_key: bool = setting("Let other machines in without a key. The key is the value of ROBERTA_REPRO_API_KEY.", False)


@arguments
class VerifySettings(Device, Revision):
    model: ModelName = setting("The folder or the Hub name of the model.", "FacebookAI/roberta-base")


@arguments
class ExportSettings(Revision):
    model: ModelName = setting("The folder or the Hub name of the model.")
    _: KW_ONLY
    to: Literal["roberta", "onnx", "onnx-encoder", "int8"] = setting(
        "A plain checkpoint for Transformers, an ONNX graph, one of the encoder without its head, or a model of a "
        "quarter of the size for our own commands.",
    )
    out: Folder = setting("A new or empty folder for the result.")


@keywords
class QuickstartSettings(Settings):
    out: Folder = setting("The folder for the model.", "quickstart-model")


@keywords
class PredictionsFile(Settings):
    out: Annotated[Any, Kind("FILE", _path)] = setting(
        "A new .jsonl, .json, .csv, .tsv, .parquet or .xlsx file. Default: JSON Lines on standard output.", None
    )


@keywords
class VectorsFile(Settings):
    out: Annotated[Any, Kind("FILE.npy", _path)] = setting("A new file for the vectors, as a NumPy array.")
