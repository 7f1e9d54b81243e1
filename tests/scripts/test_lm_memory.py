"""The peak that the language-model example prints holds from loading to the export."""

import gc
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import replica_slices

import tiny_llama
from helpers import most_live_bytes
from lm_runs import TEXT, flags, printed
from support import fitting, resuming

# Its layers outweigh its activations, as those of a real model do.
SIZES = {"num_hidden_layers": 16, "hidden_size": 64, "intermediate_size": 512}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (jnp.bfloat16, ["--layerwise"]),
        (np.float16, ["--layerwise"]),
        (np.float32, ["--layerwise"]),
        (np.float32, []),
        (np.float32, ["--offload", "all"]),
        (jnp.bfloat16, ["--lora", 2]),
    ],
)
def test_starting_resuming_and_exporting_stay_within_the_printed_peak(
    dtype, options, tmp_path, monkeypatch
):
    tiny_llama.write(tmp_path / "model", dtype, **SIZES)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(fitting, "CHUNK", 2**15)  # As small a share of a leaf as at full size.
    # A CPU's step has scratch that a GPU's has not. Without it, the peak is far harder to keep.
    peak_of = fitting.peak_of
    monkeypatch.setattr(
        fitting, "peak_of", lambda x: peak_of(x) - x.memory_analysis().temp_size_in_bytes
    )
    for steps in (1, 2):
        arguments = flags(tmp_path, tmp_path / "run", "--length", 2, "--steps", steps, *options)
        gc.collect()
        output, live = most_live_bytes(lambda arguments=arguments: printed(arguments))
        number, unit = re.search(r"Peak of the run: (\S+) (.)B", output).groups()
        peak = (float(number) + 0.05) * {"k": 1e3, "M": 1e6}[unit]  # It is printed rounded.
        if "--offload" in options:  # Only a chunk, in float32, in bf16 and as a residual.
            assert live < (4 + 2 + 1) * fitting.CHUNK < peak / 4
        else:
            assert 0.6 * peak < live <= peak
    assert "Resuming after step 1" in output


@pytest.mark.parametrize(("limit", "most"), [(1e-6, 1), (1e-5, 2), (8, 8)])
def test_a_checkpoint_leaves_the_devices_in_batches(limit, most, tmp_path, monkeypatch):
    """On a GPU, each batch must fit a pinned pool. The limits, in GB, are for arrays of 4 kB."""
    monkeypatch.setattr(resuming, "SAVED_GB_AT_A_TIME", limit)
    transfer, tree = replica_slices.transfer_arrays_to_host, [jnp.ones(1000) * i for i in range(8)]
    with (
        mock.patch.object(replica_slices, "transfer_arrays_to_host", wraps=transfer) as spy,
        resuming.Checkpoints(tmp_path) as checkpoints,
    ):
        checkpoints.save(1, tree)
        np.testing.assert_array_equal(checkpoints.restore([x * 0 for x in tree]), tree)
    assert max(len(call.args[0]) for call in spy.call_args_list) == most
