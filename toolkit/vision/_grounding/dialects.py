"""The table of dialects, each with the source that it was checked against."""

import math
import re
from typing import NamedTuple

from toolkit.vision._grounding.florence import LocationRuns
from toolkit.vision._grounding.inline import Inline
from toolkit.vision._grounding.point_tags import PointTags
from toolkit.vision._grounding.records import Records
from toolkit.vision._grounding.syntax import Syntax, listed
from toolkit.vision._grounding.units import Cells, InputPixels, Normalised, Units


class Dialect(NamedTuple):
    syntax: Syntax
    units: Units


def _corner_pairs(label_tags: tuple[str, str], box_tags: tuple[str, str], quad_tag: str) -> Inline:
    """`(x,y),(x,y)`. It is read without its tags too, since a prompt may hold the first, and decoding may drop both."""
    opening, closing = box_tags
    corners = rf"\({listed(2)}\)\s*,\s*\({listed(2)}\)"
    # GUI agents click on one pair. Only a closing tag or quote shows that it is not half of a box.
    point = rf"(?:{re.escape(opening)}\s*|(?<==['\"]))\({listed(2)}\)(?=\s*{re.escape(closing)}|['\"]\s*(?:\)|,\s*\w))"
    return Inline(
        whole=rf"(?:{re.escape(opening)}\s*)?{corners}(?!\s*,\s*\()|{point}",
        broken=rf"(?:{re.escape(opening)}|{re.escape(quad_tag)})[^<]*|\({listed(2)}\)(?:\s*,\s*\([-0-9.,\s]*\)?)+",
        label_tags=label_tags,
        box=opening + "({},{}),({},{})" + closing,
        between_boxes="",
        phrase="{label}{boxes}",
        between_phrases="",
    )


_BROKEN_LIST = r"\[[^\[\]<;,]*,[^\[\]<;]*"  # a bracket with a comma in it
_QWEN_JSON = Records("bbox_2d", "point_2d", reads_point_tags=True)
_BELOW_1000 = Normalised(1000, highest=999, rounding=math.floor)

DIALECTS = {
    # shikras/shikra: PlainBoxFormatter in mllm/dataset/process_function/box_process_function.py, and Expand2square in
    # mllm/dataset/utils/transform.py.
    "shikra": Dialect(
        Inline(
            whole=rf"[\[;](?:{listed(4)}|{listed(2)})(?=[;\]])",
            broken=rf"{_BROKEN_LIST}|[\[;]\s*[-0-9.\"']+(?:,[^\[\];]*|\Z)",
            writes_points=True,
            between_boxes=";",
            phrase="{label}[{boxes}]",
            between_phrases=" ",
        ),
        Normalised(1, decimals=3, padded_to_square=True),
    ),
    # The tokenizer's draw_bbox_on_latest_picture divides by 1000. (eval_mm/evaluate_grounding.py in QwenLM/Qwen-VL
    # divides by 999.)
    "qwen-vl": Dialect(_corner_pairs(("<ref>", "</ref>"), ("<box>", "</box>"), "<quad>"), _BELOW_1000),
    # The makers' answers in github.com/QwenLM/Qwen3-VL/issues/9.
    "qwen2-vl": Dialect(
        _corner_pairs(
            ("<|object_ref_start|>", "<|object_ref_end|>"), ("<|box_start|>", "<|box_end|>"), "<|quad_start|>"
        ),
        _BELOW_1000,
    ),
    # The makers' answer in github.com/QwenLM/Qwen3-VL/issues/940.
    "qwen2.5-vl": Dialect(_QWEN_JSON, InputPixels()),
    # QwenLM/Qwen3-VL: cookbooks/spatial_understanding.ipynb.
    "qwen3-vl": Dialect(_QWEN_JSON, Normalised(1000)),
    # OpenGVLab/InternVL: internvl_chat/eval/refcoco/evaluate_grounding.py, and normalize_coordinates in its guide to
    # the chat data format.
    "internvl": Dialect(
        Inline(
            whole=rf"\[{listed(4)}\]",
            broken=rf"{_BROKEN_LIST}|\[[-0-9.][^\[\]<]*(?:\Z|(?=\]\]))|<box>(?:[\s\[]*\Z|(?!\s*\[)[^<]*)",
            label_tags=("<ref>", "</ref>"),
            box="[{}, {}, {}, {}]",
            between_boxes=", ",
            phrase="{label}<box>[{boxes}]</box>",
            between_phrases="\n",
        ),
        Normalised(1000),
    ),
    # GoogleCloudPlatform/python-docs-samples: genai/bounding_box/boundingbox_with_txt_img.py. Points are as in the
    # prompts of the Gemini API's guide to robotics.
    "gemini": Dialect(Records("box_2d", "point"), Normalised(1000, y_first=True)),
    # google-research/big_vision: big_vision/pp/proj/paligemma/segmentation.py writes round(1023 x). The extract_objs
    # of the makers' demo reads x / 1024, although the repository's segmentation evaluator reads x / 1023.
    "paligemma": Dialect(
        Inline(
            whole=r"(?P<numbers>(?:<loc[0-9]{4}> ?){4})(?! ?<loc)(?: ?<seg[0-9]{3}>)*(?P<after>[^;<\n`]*)",
            broken=r"(?:<loc[0-9]*>? ?)+",
            box="<loc{:0>4}>" * 4,
            between_boxes=None,
            phrase="{boxes} {label}",
            between_phrases=" ; ",
        ),
        Normalised(1024, highest=1023, written_scale=1023, y_first=True),
    ),
    # transformers: quantize, dequantize and the patterns of models/florence2/processing_florence2.py.
    "florence-2": Dialect(LocationRuns(), Normalised(1000, highest=999, rounding=math.floor, offset=0.5)),
    # transformers: coordinate_to_patch_index, patch_index_to_coordinate and extract_entities_with_patch_indices in
    # models/kosmos2/processing_kosmos2.py.
    "kosmos-2": Dialect(
        Inline(
            whole=r"(?:<patch_index_[0-9]{1,4}> ?){2}(?! ?<patch)",
            broken=r"(?:<patch_index_[0-9]*>? ?)+|<object>(?!\s*<patch_index_)[^<]*",
            label_tags=("<phrase> ", "</phrase>"),
            box="<patch_index_{:0>4}>" * 2,
            between_boxes="</delimiter_of_multi_objects/>",
            phrase="{label}<object>{boxes}</object>",
            between_phrases="",
        ),
        Cells(32),
    ),
    # Molmo's training code: DataFormatter.points_to_text in olmo/data/data_formatter.py. Molmo 2's tags are as
    # the patterns in its model card read them.
    "molmo": Dialect(PointTags(), Normalised(100, decimals=1)),
}
