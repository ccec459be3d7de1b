"""Drawing and parsing beside supervision and torchvision, and tiling a batch beside torchvision."""

import itertools
from collections.abc import Callable, Iterator

import matplotlib
import numpy as np
import supervision
import torch
import torchvision
from PIL import Image
from pycocotools import mask as coco
from torchvision.transforms.functional import to_pil_image

from benchmarks.harness import growth, race
from toolkit.vision import draw_boxes, draw_heatmap, draw_keypoints, draw_masks, format_boxes, image_grid, parse_boxes

CLASSES = ["person", "car", "bicycle", "dog", "traffic light", "bus", "truck", "handbag", "umbrella", "bench"]
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype=np.uint8)

Detections = tuple[np.ndarray, np.ndarray, list[str], np.ndarray]


def video(count: int) -> Iterator[Detections]:
    """New boxes, classes and scores for each call, as in a video, so that no cache sees the same frame twice."""
    rng = np.random.default_rng(1)

    def frame() -> Detections:
        corner, ids = rng.uniform(0, (1620, 780), (count, 2)), rng.integers(len(CLASSES), size=count)
        boxes = np.hstack([corner, corner + rng.uniform(30, 300, (count, 2))])
        return boxes, ids, [CLASSES[i] for i in ids], rng.uniform(0.3, 1, count)

    return itertools.cycle([frame() for _ in range(40)])


def texts(names: list[str], scores: np.ndarray) -> list[str]:
    return [f"{name} {score:.2f}" for name, score in zip(names, scores.tolist(), strict=True)]


def ours(count: int) -> Callable[[], object]:
    frames = video(count)

    def call() -> object:
        boxes, _, names, scores = next(frames)
        return draw_boxes(FRAME, boxes, names, scores)

    return call


def with_supervision(count: int, *, placement: bool) -> Callable[[], object]:
    frames, outlines = video(count), supervision.BoxAnnotator()
    annotator = supervision.LabelAnnotator(smart_position=placement)

    def call() -> object:
        boxes, ids, names, scores = next(frames)
        detections = supervision.Detections(boxes, class_id=ids)
        return annotator.annotate(outlines.annotate(FRAME.copy(), detections), detections, texts(names, scores))

    return call


def with_torchvision(count: int) -> Callable[[], object]:
    frames, image = video(count), torch.from_numpy(FRAME).permute(2, 0, 1).contiguous()

    def call() -> object:
        boxes, _, names, scores = next(frames)
        return torchvision.utils.draw_bounding_boxes(image, torch.from_numpy(boxes), texts(names, scores))

    return call


def race_grids(side: int, dtype: torch.dtype) -> None:
    batch = (torch.rand(64, 3, side, side) * (255 if dtype == torch.uint8 else 1)).to(dtype)
    contenders = {
        "image_grid": lambda: image_grid(batch),
        "make_grid, to_pil_image": lambda: to_pil_image(torchvision.utils.make_grid(batch)),
    }
    race(f"A grid of 64 images, {side}×{side}, {str(dtype).removeprefix('torch.')}", contenders, repeat=9, goal=1)


def race_pasted_grids() -> None:
    images = [Image.fromarray(FRAME[:512, left : left + 512]) for left in range(4)]

    def pasted() -> object:
        grid = Image.new("RGB", (1024, 1024))
        for index, image in enumerate(images):
            grid.paste(image, (index % 2 * 512, index // 2 * 512))
        return grid

    race("2×2 PIL images of 512×512", {"image_grid": lambda: image_grid(images, 2, 2), "Image.paste": pasted})


def grid_of(count: int) -> Callable[[], object]:
    batch, captions = torch.rand(count, 3, 96, 96), [CLASSES[i % len(CLASSES)] for i in range(count)]
    return lambda: image_grid(batch, captions)


def grid_of_frames(count: int) -> Callable[[], object]:
    """The frames come from a generator. Past 30 of them the cells shrink, and nearly all the time goes on resizing."""
    return lambda: image_grid(FRAME for _ in range(count))


def ellipses(count: int) -> np.ndarray:
    """A mask inside each box of the video's first frame."""
    ys, xs = np.ogrid[:1080, :1920]
    masks = np.zeros((count, 1080, 1920), bool)
    for mask, (left, top, right, bottom) in zip(masks, next(video(count))[0].astype(int), strict=True):
        across = (2 * xs[:, left:right] - left - right) / (right - left)
        down = (2 * ys[top:bottom] - top - bottom) / (bottom - top)
        mask[top:bottom, left:right] = across**2 + down**2 < 1
    return masks


def race_masks(count: int) -> None:
    masks, (boxes, ids, _, _) = ellipses(count), next(video(count))
    tint, outline = supervision.MaskAnnotator(), supervision.PolygonAnnotator()
    detections = supervision.Detections(boxes, masks, class_id=ids)
    contenders = {
        "draw_masks": lambda: draw_masks(FRAME, masks),
        "supervision, tint alone": lambda: tint.annotate(FRAME.copy(), detections),
        "supervision, with outlines": lambda: outline.annotate(tint.annotate(FRAME.copy(), detections), detections),
        "draw_masks, with labels": lambda: draw_masks(FRAME, masks, ids, names=CLASSES),
    }
    race(f"{count} masks on a 1080p array", contenders, repeat=9, goal=1)


def race_coco(count: int) -> None:
    """The peer has pycocotools decode the masks."""
    encoded, (boxes, ids, _, _) = (
        coco.encode(np.asfortranarray(ellipses(count).transpose(1, 2, 0), np.uint8)),
        next(video(count)),
    )
    tint = supervision.MaskAnnotator()

    def theirs() -> object:
        masks = coco.decode(encoded).transpose(2, 0, 1).view(bool)
        return tint.annotate(FRAME.copy(), supervision.Detections(boxes, masks, class_id=ids))

    contenders = {"draw_masks": lambda: draw_masks(FRAME, encoded), "pycocotools, supervision": theirs}
    race(f"{count} run-length masks on a 1080p array", contenders)


def masks_of(count: int) -> Callable[[], object]:
    masks = ellipses(count)
    return lambda: draw_masks(FRAME, masks)


def poses(count: int) -> np.ndarray:
    rng = np.random.default_rng(2)
    return rng.uniform(0, (1800, 900), (count, 1, 2)) + rng.uniform(0, (80, 160), (count, 17, 2))


def poses_of(count: int) -> Callable[[], object]:
    keypoints = poses(count)
    return lambda: draw_keypoints(FRAME, keypoints, skeleton="coco")


def race_poses(count: int) -> None:
    keypoints = supervision.KeyPoints(poses(count).astype(np.float32))
    limbs, points = supervision.EdgeAnnotator(thickness=4), supervision.VertexAnnotator(radius=6)
    contenders = {
        "draw_keypoints": poses_of(count),
        "supervision": lambda: points.annotate(limbs.annotate(FRAME.copy(), keypoints), keypoints),
    }
    race(f"{count} poses of 17 points on a 1080p array", contenders, repeat=9, goal=1)


def heatmap_of(count: int) -> Callable[[], object]:
    values = np.random.default_rng(3).random((round(count**0.5),) * 2)
    return lambda: draw_heatmap(FRAME, values, fit="stretch")


def usual_heatmap(values: np.ndarray) -> np.ndarray:
    """The recipe that Grad-CAM scripts paste, with matplotlib's colormaps."""
    stretched = np.asarray(Image.fromarray(values).resize((1920, 1080), Image.Resampling.BILINEAR))
    colours = matplotlib.colormaps["viridis"](stretched)[..., :3]
    return (0.5 * FRAME + 0.5 * 255 * colours).astype(np.uint8)


def race_heatmaps() -> None:
    values = np.random.default_rng(3).random((14, 14), np.float32)
    contenders = {
        "draw_heatmap": lambda: draw_heatmap(FRAME, values, fit="stretch"),
        "resize, colormap, blend": lambda: usual_heatmap(values),
    }
    race("A 14×14 heat map on a 1080p array", contenders, repeat=9)


def race_matrices() -> None:
    matrix = np.random.default_rng(3).random((128, 128))

    def theirs() -> object:
        colours = matplotlib.colormaps["viridis"](matplotlib.colors.Normalize()(matrix), bytes=True)
        return Image.fromarray(colours).convert("RGB").resize((512, 512), Image.Resampling.NEAREST)

    race("A 128×128 matrix with no image", {"draw_heatmap": lambda: draw_heatmap(matrix), "colormap, resize": theirs})


def answer_of(count: int) -> str:
    boxes, _, names, _ = next(video(count))
    return format_boxes(boxes, names, "qwen3-vl", (1920, 1080))


def parsing(text: str) -> Callable[[], object]:
    return lambda: parse_boxes(text, "qwen3-vl", (1920, 1080))


def race_parsers(count: int) -> None:
    text = answer_of(count)
    contenders = {
        "parse_boxes": parsing(text),
        "supervision": lambda: supervision.Detections.from_vlm("qwen_3_vl", text, resolution_wh=(1920, 1080)),
    }
    race(f"An answer with {count} boxes in JSON", contenders, repeat=9, goal=1)


def main() -> None:
    contenders = {
        "draw_boxes": ours(100),
        "supervision": with_supervision(100, placement=False),
        "supervision, smart_position": with_supervision(100, placement=True),
        "torchvision": with_torchvision(100),
    }
    race("100 labelled boxes on a 1080p array", contenders, repeat=39, goal=1.5)
    growth("Labelled boxes", ours, 100, repeat=15)
    race_masks(50)
    race_coco(20)
    growth("Masks", masks_of, 10)
    race_poses(10)
    growth("Poses", poses_of, 10)
    race_heatmaps()
    race_matrices()
    growth("Values in a heat map", heatmap_of, 10_000)
    race_parsers(100)
    growth("Boxes in an answer", lambda count: parsing(answer_of(count)), 100)
    growth("Unclosed objects in an answer", lambda count: parsing('{"bbox_2d": [' * count), 1000)
    for side, dtype in itertools.product((224, 32), (torch.float32, torch.uint8)):
        race_grids(side, dtype)
    race_pasted_grids()
    growth("Captioned images in a grid", grid_of, 64)
    growth("1080p frames in a grid", grid_of_frames, 40, repeat=1)


if __name__ == "__main__":
    main()
