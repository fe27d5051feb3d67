"""Labels the sentiment of texts with a fused Hub model. With no text, shows it beside the original on four samples."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_modifier import cli
from model_modifier.errors import RefusalError
from model_modifier.evaluate import glue, options
from model_modifier.evaluate.agreement import Agreement
from model_modifier.evaluate.conversion import Conversion, is_tensorflow_model, open_model
from model_modifier.evaluate.text_model import TextModel

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES = ("Hello, my dog is cute", "Stop talking to me", "That painting is ugly", "Life is beautiful")
TIMED_CALLS = 9


def labels(model: TextModel, texts: Sequence[str], batch_size: int) -> list[str]:
    names = model.class_names()
    logits = model.class_logits(model.encode(texts), batch_size, progress=len(texts) > batch_size)
    return [names[row.argmax()] if names else f"LABEL_{row.argmax()}" for row in logits.rows]


def milliseconds(model: TextModel, text: str) -> float:
    rows = model.encode([text])
    return 1000 * statistics.median(model.class_logits(rows, 1, progress=False).seconds for _ in range(TIMED_CALLS))


def show_side_by_side(models: Mapping[str, TextModel], texts: Sequence[str]) -> None:
    print("".join(f"{title:22}" for title in models) + "text")
    for text in texts:
        cells = (f"{labels(model, [text], 1)[0]:9} {milliseconds(model, text):6.1f} ms" for model in models.values())
        print("".join(f"{cell:22}" for cell in cells) + text)


def polar_classes(model: TextModel, class_count: int) -> list[int]:
    """Which of the model's classes mean negative and positive, SST-2's labels 0 and 1."""
    names = model.class_names()
    named = [index for prefix in ("neg", "pos") for index, name in enumerate(names) if name.lower().startswith(prefix)]
    if len(named) != 2 and class_count != 2:
        raise RefusalError(
            f"{model.predictor.path} has {class_count} classes: name two negative and positive in config.json"
        )
    return named if len(named) == 2 else [0, 1]


def show_scores(models: Mapping[str, TextModel], data: glue.LabelledTexts, batch_size: int) -> None:
    all_logits = []
    for title, model in models.items():
        logits = model.class_logits(model.encode(data.texts), batch_size)
        classes = polar_classes(model, len(logits.rows[0]))
        score = glue.score([int(row[classes].argmax()) for row in logits.rows], data.labels)
        print(f"{title}: {score}, {score.total / logits.seconds:.1f} sentences a second")
        all_logits.append(logits.rows)
    if len(all_logits) == 2:
        print(Agreement.of("logits", *all_logits))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="a text to label")
    parser.add_argument("-m", "--model", default=MODEL, help="a Hub name or a model on disk (default: %(default)s)")
    parser.add_argument("--data", type=Path, metavar="FILE", help="score SST-2's dev.tsv")
    parser.add_argument("--batch_size", type=options.positive_int, default=32, help="texts a call (default: 32)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--original", action="store_true", help="run the Hub model as it is, not fused")
    which.add_argument("--compare", action="store_true", help="run both the original and the fused model")
    options.add_precision_flags(parser)
    options.add_wiring_flags(parser)
    args = parser.parse_args(argv)
    if args.texts and args.data:
        parser.error("give texts or --data, not both")

    data = glue.read_sst2(glue.dev_file(args.data)) if args.data else None
    is_demo = not (args.texts or data or args.original or is_tensorflow_model(Path(args.model)))
    conversions = [Conversion(args.original, args.quantization, args.bfloat16, always_fuse=args.compare)]
    if args.compare or is_demo:
        conversions.insert(0, Conversion(original=True))
    opened = (open_model(args.model, conversion, options.wiring(args), args.tokenizer) for conversion in conversions)
    models = {model.encoder: model for model in opened}

    texts = args.texts or SAMPLES
    if data:
        show_scores(models, data, args.batch_size)
    elif len(models) == 2:
        show_side_by_side(models, texts)
    else:
        (model,) = models.values()
        for label, text in zip(labels(model, texts, args.batch_size), texts, strict=True):
            print(f"{label}\t{text}")


if __name__ == "__main__":
    cli.run(main)
