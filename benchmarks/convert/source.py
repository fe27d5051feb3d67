"""The PyTorch model that the peers convert from, with the same weights as the TensorFlow export."""

import torch
import transformers

from benchmarks.protocol import Batch, Conversion, Head

MODEL_CLASSES = {
    "classifier": transformers.AutoModelForSequenceClassification,
    "tokens": transformers.AutoModelForTokenClassification,
    "answers": transformers.AutoModelForQuestionAnswering,
    "mean": transformers.AutoModel,
}


class SingleOutput(torch.nn.Module):
    """A `transformers` model that returns only the tensor that the benchmark compares."""

    def __init__(self, model: transformers.PreTrainedModel, head: Head) -> None:
        super().__init__()
        self.model = model
        self.head = head

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]
        if self.head != "mean":
            return output
        mask = attention_mask.unsqueeze(-1).float()
        return (output * mask).sum(1) / mask.sum(1)


def load_source(conversion: Conversion) -> SingleOutput:
    """Its attention is PyTorch's fused one where the model has that, which is the default."""
    model_class = MODEL_CLASSES[conversion.head]
    if transformers.AutoConfig.from_pretrained(conversion.source).is_encoder_decoder:
        model_class = transformers.AutoModelForTextEncoding
    model, loading = model_class.from_pretrained(conversion.source, output_loading_info=True)
    for key in loading["missing_keys"]:
        suffix = "/" + key.replace(".weight", ".kernel").replace(".", "/")
        for name, value in conversion.head_weights.items():
            if name.endswith(suffix):
                model.get_parameter(key).data = torch.tensor(value.T).contiguous()
    return SingleOutput(model, conversion.head).eval()


def as_arguments(batch: Batch) -> dict[str, torch.Tensor]:
    """A batch in the order of `SingleOutput.forward`."""
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: torch.tensor(batch[name]) for name in names if name in batch}
