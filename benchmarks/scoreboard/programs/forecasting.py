"""Trains one of GluonTS's estimators on hourly series, saves its predictor, and forecasts."""

import argparse
from pathlib import Path

import mxnet as mx
from gluonts.dataset.common import FileDataset
from gluonts.mx import DeepAREstimator, MQCNNEstimator, Trainer, TransformerEstimator

ESTIMATORS = {"deepar": DeepAREstimator, "mqcnn": MQCNNEstimator, "transformer": TransformerEstimator}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("estimator", choices=ESTIMATORS)
    for name in ("--batch-size", "--epochs", "--context"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--no-dropout", action="store_true")
    args = parser.parse_args()

    series = FileDataset(Path("series.json"), "H")
    estimator = ESTIMATORS[args.estimator](
        freq="H",
        prediction_length=24,
        context_length=args.context,
        batch_size=args.batch_size,
        trainer=Trainer(mx.gpu(), args.epochs, num_batches_per_epoch=2),
        **({"dropout_rate": 0} if args.no_dropout else {}),
    )
    predictor = estimator.train(series, validation_data=series)
    predictor.serialize(Path())
    print(next(predictor.predict(list(series)[:1])).quantile(0.5))


if __name__ == "__main__":
    main()
