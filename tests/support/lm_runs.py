"""Running the language-model example on a tiny model, and reading what it prints and writes."""

import contextlib
import io
import json
import re

import jax
import safetensors.numpy

import finetune_lm

TEXT = "the cat sat on the café mat\n\n" * 200


def flags(folder, out, *others):
    paths = ["--model", folder / "model", "--text", folder / "text", "--out", out]
    sizes = ["--steps", 12, "--save-every", 5, "--evaluate-every", 4, "--length", 12]
    sizes += ["--compute", "float32"]  # A later flag overrules it.
    return list(map(str, [*paths, *sizes, *others]))


def printed(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        finetune_lm.main(arguments)
    return output.getvalue()


def gains(output):
    found = re.findall(r"(\S+): held-out loss (\S+) -> (\S+)", output)
    return {name: float(start) - float(end) for name, start, end in found}


def exported_loss(output):
    return float(re.search(r"weights with a held-out loss of (\S+)", output)[1])


def weights(folder):
    return safetensors.numpy.load_file(folder / "model/model.safetensors")


def mesh():
    return jax.sharding.Mesh(jax.devices(), ("data",))


def inputs(arguments):
    args = finetune_lm.argument_parser().parse_args(arguments)
    source, text = finetune_lm.read_inputs(args)
    source.open_weights()
    return args, source, text


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
