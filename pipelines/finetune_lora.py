"""Fine-tunes distilgpt2 with LoRA on plays, with each speaker as a client.

    python pipelines/finetune_lora.py PLAYS --out runs/lora [Beam's flags]

PLAYS is a folder of CSV files with the columns `character` and `dialogue`. It needs torch,
transformers and peft, and downloads the model. The trained adapter is written to the folder
`--adapter`, from which `peft.PeftModel.from_pretrained` can load it.
"""

import argparse
import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import beamfed as bf

MODEL = "distilbert/distilgpt2"
LENGTH = 64  # The number of tokens in a row.


def speeches(plays: Path) -> dict[str, str]:
    """Returns all the lines of each speaker, as one text."""
    lines = defaultdict(list)
    for path in sorted(plays.glob("*.csv")):
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if row["character"] != "[stage direction]":
                    lines[f"{path.stem}/{row['character']}"].append(row["dialogue"])
    return {speaker: "\n".join(lines[speaker]) for speaker in sorted(lines)}


def as_rows(texts: dict[str, str], tokenizer: Any) -> dict[str, Any]:
    """Cuts each speaker's text into rows of tokens, and pads each speaker's last row."""
    cut = {"max_length": LENGTH, "truncation": True, "return_overflowing_tokens": True}
    rows = tokenizer(list(texts.values()), padding="max_length", return_tensors="np", **cut)
    speakers = np.array(list(texts))[rows["overflow_to_sample_mapping"]]
    return {"speaker": speakers, **{name: rows[name] for name in ("input_ids", "attention_mask")}}


def rows_of(plays: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the training rows and the test rows. Every tenth speaker is held out for testing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    texts = speeches(plays)
    held_out = {speaker: texts.pop(speaker) for speaker in list(texts)[::10]}
    return as_rows(texts, tokenizer), as_rows(held_out, tokenizer)


def perplexity(module: Any, rows: dict[str, Any]) -> float:
    """Measures the model's perplexity on the rows with PyTorch, without beamfed."""
    loss, count = 0.0, 0
    for at in range(0, len(rows["input_ids"]), 4):
        ids, mask = (torch.tensor(rows[n][at : at + 4]) for n in ("input_ids", "attention_mask"))
        with torch.no_grad():
            logits = module(input_ids=ids, attention_mask=mask).logits[:, :-1]
        real = mask[:, 1:] == 1
        loss += float(torch.nn.CrossEntropyLoss(reduction="sum")(logits[real], ids[:, 1:][real]))
        count += int(real.sum())
    return math.exp(loss / count)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("plays", type=Path)
    parser.add_argument("--out", default="runs/lora")
    parser.add_argument("--adapter", default="runs/lora-adapter")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cohort", type=int, default=4)
    args, beam_flags = parser.parse_known_args(arguments)

    train, test = rows_of(args.plays)
    torch.manual_seed(0)  # The same starting weights let the same command resume the run.
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, fan_in_fan_out=True)
    module = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), lora)
    before = perplexity(module, test)

    # PEFT has frozen all but the adapter, so each round stores only the adapter.
    algorithm = bf.fedavg(bf.from_torch(module), client=bf.sgd(0.3), batch_size=4, local_steps=2)
    run = bf.train(
        algorithm,
        bf.load(train, client="speaker", task="next-token"),
        test=bf.load(test, client="speaker", task="next-token"),
        rounds=args.rounds,
        cohort=args.cohort,
        eval_every=args.rounds,
        out=args.out,
        beam_flags=beam_flags,
    )
    after = run.history[-1]["test/perplexity"]
    print(f"Perplexity on the held-out speakers: {before:.1f} before, {after:.1f} after")

    module.load_state_dict(bf.to_state_dict(run.weights))
    module.save_pretrained(args.adapter)
    return {"before": before, "after": after}


if __name__ == "__main__":
    main()
