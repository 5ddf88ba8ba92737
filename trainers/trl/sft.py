"""`trl-sft`: our demonstrations and masks, and TRL's loss and updates."""

from functools import partial

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from mtrl.trainers.learner import Update
from mtrl.trainers.sft import SFT
from mtrl.trainers.trl.stint import micro_batch_rows, run_stint
from mtrl.types import Row

_NO_LABEL = -100


class TRLSFT(SFT):
    shares_work = False

    def _update(self, rows: list[Row], tokens: int) -> Update:
        lengths = [len(row.ids) for row in rows]
        at_once = micro_batch_rows(len(rows), max(lengths), self.config.micro_batch_tokens)
        columns = {"input_ids": [row.ids for row in rows], "labels": list(map(_labels, rows))}
        [log] = run_stint(
            self,
            partial(SFTTrainer, train_dataset=Dataset.from_dict(columns)),
            SFTConfig,
            max_steps=1,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=len(rows) // at_once,
            max_length=None,  # by default TRL would cut off the last turns
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        return Update(log["loss"], log["grad_norm"], sum(lengths))


def _labels(row: Row) -> list[int]:
    trained = set(row.positions)
    return [token if at in trained else _NO_LABEL for at, token in enumerate(row.ids)]
