"""Reads the collectives out of a compiled program."""

import re
from typing import NamedTuple

import numpy as np

_KINDS = r"all-[\w-]+|reduce-scatter|collective-[\w-]+|ragged-all-to-all|send|recv"
_IOTA = r"\[([\d,]*)\](?:T\(([\d,]*)\))?"


class Collective(NamedTuple):
    kind: str
    result: str
    line: str

    @property
    def nbytes(self):
        """The size of the result on one device."""
        arrays = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", self.result)
        return sum(
            int(bits or 8) // 8 * int(np.prod(_numbers(shape)))
            for bits, shape in arrays
        )

    def crosses(self, devices):
        """Whether it joins some of these devices with others."""
        return any(x & devices and x - devices for x in map(set, self._groups()))

    def _groups(self):
        if listed := re.search(r"(?:groups|pairs)=\{(\{.*?\})\}", self.line):
            return [_numbers(x) for x in re.findall(r"\{(.*?)\}", listed[1])]
        if iota := re.search(rf"groups=\[(.*?)\]<={_IOTA}", self.line):
            return _iota(iota[2], iota[3]).reshape(_numbers(iota[1])).tolist()
        pattern = rf"groups=mesh\[(.*?)\](?:, device_ids=\({_IOTA}\))? \{{(.*?)\}}"
        mesh, shape, order, along = re.search(pattern, self.line).groups()
        sizes = {name: int(n) for name, n in re.findall(r"'(\w+)'=(\d+)", mesh)}
        axes = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", along)]
        devices = _iota(shape or str([*sizes.values()]), order)
        devices = np.moveaxis(
            devices.reshape([*sizes.values()]), axes, range(len(axes))
        )
        return devices.reshape(np.prod(devices.shape[: len(axes)]), -1).T.tolist()


def _iota(shape, order):
    devices = np.arange(np.prod(_numbers(shape))).reshape(_numbers(shape))
    return devices.transpose(_numbers(order)) if order else devices


def _numbers(text):
    return [int(x) for x in re.findall(r"\d+", text)]


def collectives(jitted, *arguments):
    text = jitted.lower(*arguments).compile().as_text()
    return [
        Collective(found[2], re.sub(r"\{.*?\}|/\*.*?\*/", "", found[1]), found[0])
        for found in re.finditer(rf"= (.*?) ({_KINDS})\(.*", text)
    ]
