"""Local judges against true labels, on the multi-hop samples in MTRL_TEST_DATA."""

import os
from pathlib import Path

import cyclopts

from mtrl.auditing.accuracy import JudgeConfig, measure_judge

SAMPLES = {
    "HotpotQA": "hotpotqa/hotpot_dev_distractor_v1.json",
    "MuSiQue": "musique/musique_train.json",
}
CLASSIFIERS = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "cross-encoder/qnli-distilroberta-base",
    "cross-encoder/nli-deberta-v3-xsmall",
)
MODELS = (*CLASSIFIERS, "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
FIGURES = ("auc_where_asked", "agreement", "calibration_error", "length_bias")


def main(part: str = "useful", models: tuple[str, ...] = MODELS) -> None:
    print("", "model", "data", "cases", "AUC", *FIGURES, "ms a case", "", sep=" | ")
    for model in models:
        for name, file in SAMPLES.items():
            data = str(Path(os.environ["MTRL_TEST_DATA"], file))
            options = {"judge": {"model": model, "cache": False}}
            config = JudgeConfig(data=data, part=part, options=options)
            result = measure_judge("mtrl/search-qa-judged", config)
            auc = "{:.2f} [{:.2f}, {:.2f}]".format(result["auc"], *result["auc_interval"])
            figures = (f"{result[figure]:.2f}" for figure in FIGURES)
            pace = round(1000 * result["seconds"] / result["cases"])
            print("", model, name, result["cases"], auc, *figures, pace, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
