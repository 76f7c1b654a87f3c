"""Counting the kernels of an optimized XLA program for a GPU."""

import math
import re
from typing import NamedTuple

# These instructions only name or arrange buffers.
_FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_INSTRUCTION = re.compile(r"%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z-]+)\((?P<rest>.*)")


class Cost(NamedTuple):
    """Kernel launches, and the bytes of their operands and results."""

    launches: int
    byte_count: int


def _count_type_bytes(type_text: str) -> int:
    total = 0
    for element, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", type_text):
        element_bytes = 1 if element == "pred" else int(element[1:]) // 8
        total += element_bytes * math.prod(map(int, re.findall(r"\d+", dimensions)))
    return total


class Program:
    """The computations in the text of a compiled program."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[re.Match[str]]] = {}
        instructions: list[re.Match[str]] = []
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                instructions = self._computations["ENTRY" if header[1] else header[2]] = []
            elif match := _INSTRUCTION.search(line):
                instructions.append(match)

    def measure_iteration(self) -> Cost:
        """Return the cost of one iteration of the last top-level loop that has no fixed length."""
        loops = [x["rest"] for x in self._computations["ENTRY"] if x["opcode"] == "while"]
        return self._measure_loop([x for x in loops if "known_trip_count" not in x][-1])

    def _measure_loop(self, attributes: str) -> Cost:
        """A loop of unknown length counts once. A loop of known length evaluates no condition."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
        names = re.findall(rf"(?:body{'' if known else '|condition'})=%([\w.-]+)", attributes)
        costs = zip(*map(self._measure_computation, names), strict=True)
        return Cost(*(sum(values) * (int(known[1]) if known else 1) for values in costs))

    def _measure_computation(self, name: str) -> Cost:
        instructions = self._computations[name]
        sizes, costs = {x["name"]: _count_type_bytes(x["type"]) for x in instructions}, [Cost(0, 0)]
        for instruction in instructions:
            names = set(re.findall(r"%([\w.-]+)", instruction["rest"]))
            if instruction["opcode"] == "while":
                costs.append(self._measure_loop(instruction["rest"]))
            elif instruction["opcode"] in ("conditional", "call"):
                costs.append(max(map(self._measure_computation, names & self._computations.keys())))
            elif instruction["opcode"] not in _FREE_OPCODES:
                used = names & sizes.keys() | {instruction["name"]}
                costs.append(Cost(1, sum(sizes[x] for x in used)))
        return Cost(*map(sum, zip(*costs, strict=True)))
