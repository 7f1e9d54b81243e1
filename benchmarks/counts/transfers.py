"""The transfers between host and device in the LM example's step, compiled for an H100.

The bytes and their order come from the compiled schedule. The times are estimates from that order
and two assumed speeds. They count only matrix products and transfers, and no GPU has checked them.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.counts import lm_peak
from support import fitting

HOST = ":S(5)"  # How the layout of an array says that it is in the host's memory.


class Operation(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found and found[1]


class Transfer(NamedTuple):
    """A host array or one slice of it, in one place of the program."""

    to_host: bool
    size: int  # In bytes.
    # In turn `n` of its loop, it is at the byte `offset + n * stride`, clamped to the array. None
    # if XLA could not work that out, and so needs a kernel in place of the copy engine.
    offset: int | None
    stride: int | None


class Event(NamedTuple):
    """What a step does next: start a transfer, wait for one, or else multiply matrices."""

    name: str
    started: Transfer | None = None
    is_wait: bool = False
    flops: int = 0


class Program:
    """The text of a compiled program, whose operations stand in the order in which they start."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Operation]] = {}
        for entry, name, body in re.findall(r"^(ENTRY )?(%\S+) .*\{\n((?:  .*\n)*)\}", text, re.M):
            lines = re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", body)
            self.computations["ENTRY" if entry else name] = {
                name: Operation(name, type, opcode, re.findall(r"%[^\s,]+", operands), rest)
                for name, type, opcode, operands, rest in lines
            }

    def events(self, computation: str = "ENTRY") -> Iterator[Event]:
        """Those of a whole step, with each loop gone through as often as it runs."""
        operations = self.computations[computation]
        for x in operations.values():
            if x.opcode == "while":
                turns = int(x.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
                yield from list(self.events(x.attribute(r"body=([^\s,]+)") or "")) * turns
            elif x.opcode.endswith("-start") and HOST in x.type:
                yield Event(x.name, started=self._transfer(x))
            elif x.opcode.endswith("-done"):
                yield Event(x.operands[0], is_wait=True)
            elif called := x.attribute(r"calls=([^\s,]+)"):
                yield from self.events(called)
            elif (axes := x.attribute(r'lhs_contracting_dimensions":\[(.*?)\]')) is not None:
                left = _shape(operations[x.operands[0]].type)
                summed = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
                yield Event(x.name, flops=2 * summed * math.prod(_shape(x.type)))

    def _transfer(self, start: Operation) -> Transfer:
        if start.opcode == "copy-start":  # Its type begins with that of the copy.
            return Transfer(HOST in start.type.split("}")[0], _bytes(start.type[1:]), 0, 0)
        inner = self.computations[start.attribute(r"calls=([^\s,]+)") or ""]
        (x,) = (x for x in inner.values() if x.opcode.endswith("slice"))
        to_host = x.opcode == "dynamic-update-slice"
        moved = inner[x.operands[1]] if to_host else x
        # Newer versions of XLA give the two numbers last, under "linear".
        places = re.findall(r'"byte_offset":"(-?\d+)","byte_stride":"(-?\d+)"', x.attributes)
        offset, stride = map(int, places[-1]) if places else (None, None)
        return Transfer(to_host, _bytes(moved.type), offset, stride)


def _shape(type: str) -> list[int]:
    """That of the first array."""
    return [int(x) for x in re.findall(r"\d+", type[type.index("[") : type.index("]")])]


def _bytes(type: str) -> int:
    bits = re.sub(r"e\dm\d.*|\D", "", type[: type.index("[")])
    return int(bits or 8) // 8 * math.prod(_shape(type))


def bytes_moved(events: list[Event], to_host: bool) -> int:
    return sum(x.started.size for x in events if x.started and x.started.to_host == to_host)


def seconds(events: list[Event], bandwidth: float, flop_rate: float) -> tuple[float, float]:
    """The time that the device multiplies, and the time that it waits for transfers.

    Transfers go one at a time in the order in which they start, whatever their direction.
    """
    now = waited = link_is_free = 0.0
    ends: dict[str, float] = {}
    for event in events:
        if event.started:
            link_is_free = max(link_is_free, now) + event.started.size / bandwidth
            ends[event.name] = link_is_free
        wait = max(ends.get(event.name, 0) - now, 0) if event.is_wait else 0
        now, waited = now + wait + event.flops / flop_rate, waited + wait
    return now - waited, waited


def least_bytes(
    weights: int, table: int, state: int, inputs: int, is_clipped: bool
) -> tuple[int, int]:
    """What has to go to the device and to the host, from the bytes that are kept on the host.

    No layer stays on the device between passes. The state goes both ways once. The weights and the
    layers' inputs are read in every pass that needs them, and written once. Each backward pass can
    do without one `table` of the weights: the head is still there from the forward pass, and the
    embedding is not needed to measure its gradient.
    """
    backward_passes = 2 if is_clipped else 1
    return state + weights + backward_passes * (weights - table + inputs), state + weights + inputs


def least_for_the_example(config: Any, flags: str, length: int) -> tuple[int, int]:
    stepper, sequences = lm_peak.plan(config, flags)
    (params, state), _ = stepper.shapes
    weights = fitting.size_of(params) if stepper.offload == "all" else 0
    inputs = 2 * sequences * length * config.hidden_size * config.num_hidden_layers  # In bf16.
    table = 2 * config.vocab_size * config.hidden_size if weights else 0
    return least_bytes(weights, table, fitting.size_of(state), inputs, bool(stepper.max_norm))


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=lm_peak.MODELS, default=["Llama-3-8B"])
    parser.add_argument("--offload", nargs="+", choices=["state", "all"], default=["state", "all"])
    parser.add_argument("--sequences", nargs="+", type=workloads.count, default=[1, 8])
    parser.add_argument("--length", type=workloads.count, default=4096)
    parser.add_argument("--bandwidth", type=float, default=50, help="in GB/s; PCIe 5 has about 50")
    parser.add_argument("--tflops", type=float, default=600, help="the rate of matrix products")
    args = parser.parse_args(argv)

    def row(model: str, offload: str, sequences: int) -> dict[str, Any]:
        flags = f"--batch {sequences} --micro-batches {sequences} --offload {offload}"
        step = lm_peak.MODELS[model], flags, args.length
        events = list(Program(lm_peak.step_on_an_h100(*step).as_text() or "").events())
        moved = [bytes_moved(events, to_host) for to_host in (False, True)]
        least = least_for_the_example(*step)
        excess = [100 * (x / y - 1) for x, y in zip(moved, least, strict=True)]
        working, waiting = seconds(events, args.bandwidth * 1e9, args.tflops * 1e12)
        return {
            "model": model,
            "offload": offload,
            "sequences": sequences,
            "GB to device": moved[0] / 1e9,
            "GB to host": moved[1] / 1e9,
            "% over least": f"{excess[0]:.1f}, {excess[1]:.1f}",
            "s of products": working,
            "s of transfers": sum(moved) / args.bandwidth / 1e9,
            "% of step waiting": 100 * waiting / (working + waiting),
        }

    rows = [row(*x) for x in itertools.product(args.models, args.offload, args.sequences)]
    workloads.print_table(f"Transfers at {args.length} tokens (counts and estimates)", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
