"""Compares the LM example's logits and held-out loss with those of transformers, in float32.

It takes the example's flags, and needs `pip install ".[parity]"`. To check an export, give its
folder as --model. It imports the example, so run it with PYTHONPATH=examples.
"""

import jax
import numpy as np
import torch
import transformers
from jax.sharding import Mesh

import finetune_lm


def compare(argv: list[str] | None = None) -> dict[str, float]:
    args = finetune_lm.argument_parser().parse_args(argv)
    args.compute = "float32"
    source, text = finetune_lm.read_inputs(args)
    source.open_weights()
    ours = finetune_lm.load_model(args, source, np.float32, Mesh(jax.devices(), ("data",)))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = torch.from_numpy(text.held_out).long()
    with torch.no_grad():
        wanted = theirs.eval()(rows, labels=rows)
    logits = wanted.logits[:, :-1].numpy()
    found = jax.jit(lambda model, tokens: model(tokens))(ours, text.held_out[:, :-1])
    return {
        "largest logit": float(abs(logits).max()),
        "largest difference": float(abs(found - logits).max()),
        "our loss": float(finetune_lm.held_out_loss(ours, text.held_out)),
        "their loss": float(wanted.loss),
    }


if __name__ == "__main__":
    for name, value in compare().items():
        print(f"{name}: {value:.6g}")
