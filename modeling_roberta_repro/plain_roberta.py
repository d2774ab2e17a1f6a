"""Our models under stock RoBERTa's names and config, which is what makes them save as plain `roberta`."""

from transformers import RobertaConfig

from . import modeling


class RobertaModel(modeling.RobertaReproModel):
    config: RobertaConfig
    _auto_class: str | None = None


class _PlainHead(modeling.RobertaReproPreTrainedModel):
    config: RobertaConfig
    _auto_class: str | None = None

    def _new_encoder(self, add_pooling_layer: bool = False) -> RobertaModel:
        return RobertaModel(self.config, add_pooling_layer)


class RobertaForMaskedLM(_PlainHead, modeling.RobertaReproForMaskedLM):
    pass


class RobertaForSequenceClassification(_PlainHead, modeling.RobertaReproForSequenceClassification):
    pass


class RobertaForTokenClassification(_PlainHead, modeling.RobertaReproForTokenClassification):
    pass


class RobertaForQuestionAnswering(_PlainHead, modeling.RobertaReproForQuestionAnswering):
    pass


class RobertaForMultipleChoice(_PlainHead, modeling.RobertaReproForMultipleChoice):
    pass
