"""Ordinary Gluon programs, none of which knows of autofit. `python -m benchmarks.programs` prints their table.

Each takes a scale, by which its batch grows. Weights are random. So that plain Gluon can be the judge, there is no
dropout, of which a split batch draws other masks, and ELU follows BatchNorm in place of ReLU. With ReLU, rounding in
the statistics flips a few units, and Adam turns that into several percent of a step, which would hide a real fault.
"""

from . import deepar, deeplab, distillation, evaluation, gan, recommender, style, transformers

PROGRAMS = {
    "distillation": distillation.distil,
    "gan": gan.dcgan,
    "style-transfer": style.transfer,
    "deeplab-v3": deeplab.segment,
    "bert-fine-tuning": transformers.fine_tune_bert,
    "bert-pre-training": transformers.pre_train_bert,
    "gpt-2": transformers.train_gpt2,
    "deepar": deepar.forecast,
    "recommender": recommender.recommend,
    "evaluation": evaluation.evaluate,
}
