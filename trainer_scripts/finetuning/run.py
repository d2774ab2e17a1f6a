"""The `finetune` function: read the rows, build the model, train it, score it and save it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..checkpoints.description import describe
from ..checkpoints.loading import load_config
from ..checkpoints.saving import save_model
from ..declarations import takes
from ..inference.evaluation import scores_of
from ..inference.predictor import Predictor
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import FinetuneSettings
from ..tasks.shared.examples import fingerprint
from ..tasks.shared.metrics import Scores
from ..tasks.shared.registry import task_named
from .cross_validation import affordable_folds, answers_of_folds, run_folds
from .data import EvalRows, FinetuningData, TrainingRows, read_eval_rows, read_training_rows
from .few_shot import choose_method
from .method import Found, Method, Start
from .model import fold_in_target_scale, with_task_head
from .older_runs import origin_as_begun, parted_as_begun
from .origin import Origin
from .plan import FinetuningPlan, check_request, make_plan, requested_settings
from .recipes import recipe_for
from .report import Finetuned, write_finetuning_card
from .roles import parted
from .scoring import (
    at_temperature,
    balance_classes,
    calibrate,
    logit_spread,
    mistakes_file,
    restore_spread,
    score_before,
    write_mistakes,
)
from .trainer import Finetuning

log = logging.getLogger(__name__)

Record = RunRecord[FinetuningPlan]


@takes(FinetuneSettings)
def finetune(settings: FinetuneSettings) -> Finetuned:
    """Train a model for a task on labelled rows, or a classifier on its labels' names. The same call again resumes.

    The result's `evaluation` has the scores on rows that were not trained on. Texts that differ only in letter case,
    spaces or punctuation are copies, and stay on one side. Without `eval`, a tenth of `train` is held out, up to 2,000
    rows, with each class's share but never its last row. A classifier of under 1,000 rows, or of under 20 a class, is
    cross-validated instead, in up to five folds. That ends once 200 rows are scored, or sooner if the folds are slow.

    The settings are the paper's: batches of 16, 6% warm-up, linear decay and weight decay 0.1 (0.01 for qa). But
    gradients are clipped at 1, and these differ:

    - A run takes 10 epochs, or up to 30 to reach 250 steps. It takes fewer, down to 3, if those reach 6,250 steps.
      With tilted rates, 6 to 9 are enough if they reach 1,250 steps. That is the same on every machine.
    - At base size, on up to 10,000 rows or 50 a class, the rates are tilted. The top layer gets 5e-5, each layer below
      it 0.9 of the one above, and a new head 20 times the top layer's. At large size, that holds up to 2,000 rows or
      50 a class, from 1.7e-5. A `learning_rate` of your own holds for all alike.
    - The word vectors of a RoBERTa from the fast recipe of `pretrain`, up to size medium, get ten times the rate.
      At size small, with up to 20 rows a class, such a classifier also gets three times the rate as a whole.
    - Only the embedding rows that the texts use are trained. The others decay once, at the end, to the same weights.

    A few-shot run fits its head to the frozen model. An embedder's class starts at the centre of its rows and its
    name, which counts as two rows. A masked-LM model is read at the mask of a template, through its own scores for the
    labels' words. Either is mixed with a ridge regression, as does best under cross-validation. Then the layers alone
    are trained, for 3 to 5 epochs, and for 32 steps or more. From base size up, the rate falls by layer.

    For classify, a row with a blank label is unlabelled. While an embedder has under two labels a class, k-means
    from the classes' names and rows guesses labels for ten such rows a class, if the classes prove to be what sets the
    rows apart. In a table from `review`, only the rows that it drew at random are scored.
    """
    return FinetuningRun(settings).carry_out()


class FinetuningRun(Run[FinetuningPlan, Finetuned]):
    record_name, plan_class, keeps_checkpoints = "finetune.json", FinetuningPlan, False

    # What `set_up` finds, in that order.
    origin: Origin
    rows: TrainingRows
    method: Method
    eval_rows: EvalRows
    data: FinetuningData  # As read. The method may change its task, so `training.data` is what the model learns from.
    model: PreTrainedModel

    def __init__(self, settings: FinetuneSettings, *others: Any) -> None:
        super().__init__(settings, *others)
        self.settings, self.task_class = settings, task_named(settings.task)
        check_request(settings, self.task_class, self.fields)

    def set_up(self) -> Record:
        stored = self.processes.on_first(self.stored)
        self._read_training_rows(stored)
        self.method = choose_method(
            self, self.settings, self.origin, self.rows, stored.plan.few_shot if stored else None
        )
        self._part_rows(stored)
        self.model, model_digest = with_task_head(self.origin, self.data.task, self.data.trained, self.settings.seed)
        digests = {"model": model_digest, "train": self.rows.digest(), "eval": self.eval_rows.digest}
        plan = make_plan(self, self.settings, self.data, self.origin, self.method, digests)
        request = RunRecord(requested_settings(self.settings, self.fields, plan), plan, self.data.tokens_digest())
        record = self.processes.on_first(lambda: self.resumed(request))
        if not record.results and record.data_digest not in (None, request.data_digest):
            raise InputError(
                f"{self.folder.path} holds a run that began with other tokens for these rows. Restore the tokenizer of "
                f"{self.settings.model}, or give another `out`."
            )
        return record

    def train(self, record: Record, checkpoint: Path | None) -> History:
        def repeat_on(data: FinetuningData) -> Finetuning:
            model, _ = with_task_head(self.origin, data.task, data.trained, record.plan.seed)
            return self._training(record.plan, model, data, None)

        self.training = self._training(record.plan, self.model, self.data, record.chosen if checkpoint else None)
        data = replace(self.data, guessed=self.training.data.guessed)  # For their cost. Each fold guesses anew.
        self.folds = affordable_folds(data, record.plan, recipe_for(self.origin.model.config))
        record.chosen = self.training.found
        self.method.explain(self.data, record.chosen)
        self.begin(record, checkpoint, self._describe())
        self.before_training()
        history = self.training.train(self.training.steps, checkpoint)
        run_folds(self, record, data, self.folds, repeat_on)
        return history

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, plan, described = self.training, record.plan, self._describe()
        model, step = training.trained_model(history)
        found = {name: training.found.get(name) for name in ("template", "label_words")}
        results = {"task": plan.task, **self._score_and_calibrate(record, model, step), **found}
        results |= {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        results["assumed"] = [*self.rows.examples.assumed, *self.eval_rows.assumed]
        results["unlabelled"] = len(self.rows.reader.unlabelled) or None
        results["guessed"] = len(training.data.guessed) or None
        results["few_shot"] = plan.few_shot or None
        results["best_epoch"] = round(step / training.epoch_steps, 2) if self.method.scores_each_epoch else None
        record.steps, record.folds = training.steps, None

        self._write_model(model, staging)
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        sources = {"train": self.rows.name, "eval": self.eval_rows.name}
        if training.data.scored and not self.eval_rows.name:
            sources["eval"] = "held out of the training file"
        data = sources | {name: described[name] for name in ("train_examples", "train_truncated")}
        recipe = described | found | plan.arguments | {"temperature": result.temperature}
        write_finetuning_card(staging, self.settings.model, plan, {"Data": data, "Recipe": recipe}, result, history)
        return results

    def result(self, record: Record, results: dict[str, Any]) -> Finetuned:
        mistakes = str(file) if (file := mistakes_file(self.folder)).exists() else None
        result = Finetuned.of_json({**results, "mistakes": mistakes, "out": str(self.folder.path)})
        for doubt in result.doubts(self.data.task.could_take_windows):
            log.warning(doubt)
        return result

    def _read_training_rows(self, stored: Record | None) -> None:
        """Their labels decide whether the starting model keeps its head."""
        settings, older = self.settings, stored.older if stored else None
        load_config(settings.model)  # It refuses a model that cannot be trained.
        wants_head = not settings.asks_for_few_shot()
        origin = Origin.of(describe(settings.model), self.task_class, settings.max_length, wants_head)
        if stored and older:
            origin = origin_as_begun(origin, self.task_class, settings.max_length or stored.plan.max_length, older)
        task = self.task_class(origin.encoder()).with_windows(settings.windows)
        self.rows = read_training_rows(settings, task, origin)
        self.origin = origin.keeping_head(self.rows.reader.keeps_head, wants_head)

    def _part_rows(self, stored: Record | None) -> None:
        rows, origin, older = self.rows, self.origin, stored.older if stored else None
        task = rows.task if older else rows.reader.with_related_labels()
        self.eval_rows = read_eval_rows(self.settings, replace(rows.reader, task=task), origin)
        if stored and older:
            data = parted_as_begun(task, rows.examples, self.eval_rows.examples, origin, stored.plan, older)
        else:
            data = parted(task, rows.examples, rows.like_new_rows(), self.eval_rows.examples, origin, self.fields)
        if rows.reader.rows_were_chosen and not self.eval_rows.examples:
            log.info("`review` chose these rows, so only its random sample among them can be scored.")
        taken = {fingerprint(example.inputs) for example in [*rows.examples, *self.eval_rows.examples]}
        unlabelled = [example for example in rows.reader.unlabelled if fingerprint(example.inputs) not in taken]
        data = replace(data, task=replace(task, trained_on=data.trained), unlabelled=unlabelled)
        self.data = self.method.with_names(data)

    def _training(
        self, plan: FinetuningPlan, model: PreTrainedModel, data: FinetuningData, found: Found | None
    ) -> Finetuning:
        start = self.method.fit_start(Start(model, self.origin.tokenizer, data), found)
        return Finetuning(self, plan, self.origin, self.method, start)

    def _score_and_calibrate(self, record: Record, model: PreTrainedModel, step: int) -> Scores:
        training, task = self.training, self.training.task
        given = Predictor(self.settings.model, device=str(self.device)) if self.origin.keeps_head else None
        if record.folds:
            answered = answers_of_folds(training.data, self.folds, record.folds)
        else:
            answered = training.scored_answers(model, step)
        if answered and record.plan.calibrate:
            task, answered, scores = calibrate(model, task, answered)
        else:
            spread = training.found.get("logit_spread")
            if given and task.classifies_texts and record.plan.calibrate:
                spread = logit_spread(given.engine, given.task, training.data)
            if spread:
                task, answered = at_temperature(task, answered, restore_spread(model, training.data, spread))
            scores = scores_of(task, answered) if answered else {}
        if record.plan.shifts_odds:
            answered = balance_classes(model, training.data, answered)
            scores |= scores_of(task, answered) if answered else {}
        if not answered:
            return {}
        if record.folds:  # A threshold holds only for the model that it was found on.
            scores = {name: x for name, x in scores.items() if name not in ("automation", "curve")}
            scores["cross_validated"] = True
        if given:
            scores["scores_before"] = score_before(given, task, [x.example for x in answered])
        write_mistakes(self.folder, task, answered)
        return scores

    def _write_model(self, model: PreTrainedModel, staging: Path) -> None:
        training, given, layers = self.training, self.origin.model, model.config.num_hidden_layers
        learned = [fingerprint(example.inputs) for example in [*self.data.trained, *self.data.set_aside]]
        provenance, rows = given.after_learning(learned)
        provenance = replace(
            provenance,
            rules=training.task.encoder.reading.rules,
            has_template=training.task.encoder.reading.has_template,
            pooling_layer=layers - 1 if layers > given.depth else None,
            has_fixed_head=training.has_fixed_head,
        )
        fold_in_target_scale(model, training.task.target_scale())
        save_model(model, training.tokenizer, staging, training.plan.save_as, provenance, rows)

    def _describe(self) -> dict[str, Any]:
        training, plan = self.training, self.training.plan
        return {
            "task": plan.task,
            "train_examples": len(training.data.trained),
            "train_truncated": training.data.encoded.truncated,
            "eval_examples": len(training.data.scored) + sum(map(len, self.folds)),
            "max_length": plan.max_length,
            "epochs": round(training.steps / training.epoch_steps, 2),
            "steps": training.steps,
            "batch_size": plan.batch_size,
            "learning_rate": plan.arguments["learning_rate"],
            "layer_decay": plan.layer_decay if plan.layer_decay < 1 else None,
            "lora_rank": plan.lora_rank,
            "best_epoch_by": plan.chosen_by if plan.chooses_epoch else None,
            "precision": self.precision,
            "seed": plan.seed,
        }
