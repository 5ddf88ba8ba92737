"""An mtrl environment in your own TRL trainer: python examples/with_trl.py [MODEL]"""

import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # it is read on import

import torch
from trl import GRPOConfig, GRPOTrainer

from mtrl.trainers import for_trl

on_gpu = torch.cuda.is_available()
config = GRPOConfig("runs/with-trl", max_steps=2, use_cpu=not on_gpu, bf16=on_gpu, report_to="none")
model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
GRPOTrainer(model, args=config, **for_trl("mtrl/search-qa", max_turn_tokens=48)).train()
