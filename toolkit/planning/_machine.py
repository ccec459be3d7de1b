"""The rates of the devices that a run is on."""

from typing import Literal, NamedTuple, TypeAlias

from toolkit._base.arguments import check_integer, check_number
from toolkit._devices import Peaks, card_named
from toolkit._runs.spec import RunSpec
from toolkit.errors import UnknownDeviceError

Interconnect: TypeAlias = Literal["nvlink", "pcie"] | float | None

_GIGA, _TERA = 1e9, 1e12
_USUAL_BEST_SHARE = 0.8  # of the peak: the median over the data-centre cards whose best matmul has been measured
_FLOAT32_SHARE = 0.25  # of the 16-bit peak, on a card that has no figure for float32


class Machine(NamedTuple):
    """In FLOP/s and bytes per second."""

    peaks: Peaks
    best_share: float  # of a peak, that the best matmul reaches
    memory: float
    link: float  # between the devices of a node
    is_pcie: bool  # the link's rate is PCIe's on paper
    host_link: float
    network: float | None  # of a node; None on one node

    def peak(self, dtype: str, *, is_convolution: bool = False) -> float:
        """By default, torch lets only convolutions use TF32. A card without bfloat16 computes it in float32."""
        peaks = self.peaks
        float32 = peaks.float32 or _FLOAT32_SHARE * (peaks.float16 or 0)
        by_dtype = {"bfloat16": peaks.bfloat16, "float16": peaks.float16, "float32": is_convolution and peaks.tfloat32}
        return _TERA * (by_dtype.get(dtype) or float32)


def find_machine(run: RunSpec, interconnect: Interconnect, devices_per_node: int) -> Machine:
    name = run.device.name
    card = card_named(name)
    if card is None or card.bandwidth is None:
        raise UnknownDeviceError(
            f"the speed of {name!r} is not on record; pass device= with the name of a GPU such as 'H100', "
            "'A100 80GB' or 'RTX 4090', or of the nearest such card with your own capacity="
        )
    peaks, links = card.peaks, card.links
    if interconnect == "nvlink" and links.direct is None:
        raise ValueError(f"{name} has no NVLink on record; pass interconnect='pcie', or the link's bytes per second")
    if isinstance(interconnect, str) and interconnect not in ("nvlink", "pcie"):
        raise ValueError(f"interconnect is {interconnect!r}; expected None, 'nvlink', 'pcie' or bytes per second")
    is_pcie = interconnect == "pcie" or (interconnect is None and links.direct is None)
    if interconnect is None or isinstance(interconnect, str):
        link = _GIGA * (links.pcie if is_pcie else links.direct or 0)
    else:
        link = check_number("interconnect", interconnect)
    has_nodes = run.devices > check_integer("devices_per_node", devices_per_node)
    return Machine(
        peaks=peaks,
        best_share=card.best_matmul / peaks.bfloat16 if card.best_matmul and peaks.bfloat16 else _USUAL_BEST_SHARE,
        memory=_GIGA * card.bandwidth,
        link=link,
        is_pcie=is_pcie,
        host_link=min(link, _GIGA * links.pcie),  # slow lanes between the cards are those to the host too
        network=_GIGA * links.network if has_nodes else None,
    )
