"""Compares the LM example's logits and held-out loss with those of transformers, in float32.

It takes the example's flags, and needs `pip install ".[parity]"`. To check an export, give its
folder as --model.
"""

import jax
import numpy as np
import torch
import transformers
from jax.sharding import Mesh

import finetune_lm
from support import lm_steps


@jax.default_matmul_precision("highest")  # Or a recent GPU would use TF32.
def compare(argv: list[str] | None = None) -> dict[str, float]:
    args = finetune_lm.argument_parser().parse_args(argv)
    args.compute = "float32"
    source, text = finetune_lm.read_inputs(args)
    source.open_weights()
    ours = finetune_lm.load_model(args, source, np.float32, Mesh(jax.devices(), ("data",)))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    batch = text.held_out(args.held_out_rows)
    rows = torch.from_numpy(np.hstack([batch.tokens[:, :1], batch.labels])).long()
    is_ignored = torch.from_numpy(np.pad(batch.weights == 0, [(0, 0), (1, 0)]))
    with torch.no_grad():
        wanted = theirs.eval()(rows, labels=rows.masked_fill(is_ignored, -100))
    logits = wanted.logits[:, :-1].numpy()
    found = jax.jit(lambda model, tokens: model(tokens))(ours, batch.tokens)
    return {
        "largest logit": float(abs(logits).max()),
        "largest difference": float(abs(found - logits).max()),
        "our loss": float(lm_steps.held_out_loss(ours, batch)),
        "their loss": float(wanted.loss),
    }


if __name__ == "__main__":
    for name, value in compare().items():
        print(f"{name}: {value:.6g}")
