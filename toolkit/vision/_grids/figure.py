"""The figure that `show` returns, and its images. This file loads matplotlib, so `show` imports it when called."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from toolkit.vision._types import Pixels


class ShownOnceFigure(Figure):
    """A notebook displays the value of a cell, and then every figure that is still open in pyplot."""

    def _repr_html_(self) -> str | None:
        # IPython asks for this whenever it displays the figure. Closing it then avoids a second display, while a
        # figure that was assigned or made in a loop stays open and is shown at the end of the cell.
        if "inline" in plt.get_backend():
            plt.close(self)
        html: str | None = super()._repr_html_()
        return html


class FullResolutionImage(AxesImage):
    """Keeps every pixel in PDF, SVG and PostScript, and is still smoothed when it is shrunk for a screen or a PNG."""

    def draw(self, renderer: RendererBase) -> None:
        interpolation = self.get_interpolation()
        is_default = interpolation in ("auto", "antialiased")  # the second is its name before matplotlib 3.10
        if not (is_default and renderer.option_scale_image()):
            super().draw(renderer)
            return
        self.set_interpolation("none")
        try:
            super().draw(renderer)
        finally:
            self.set_interpolation(interpolation)


def add_picture(axes: Axes, picture: Pixels) -> None:
    image = FullResolutionImage(axes, origin="upper", resample=True)
    image.set_data(picture)
    image.set_clip_path(axes.patch)
    image.set_extent(image.get_extent())  # which sets the limits of the axes
    axes.add_image(image)
    axes.set_aspect("equal")
