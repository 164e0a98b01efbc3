"""What a vision-language model needs of its images, read from the model's own files."""

import dataclasses
import json
import os
import re
from dataclasses import dataclass
from typing import Any, Self

from . import _checks as checks
from . import _native

_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_FAMILIES = (*_QWEN, "llava", "gemma3")
# These are the defaults of transformers' image processors, which a model's files need not repeat.
_CLIP_NORMAL = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_GEMMA_NORMAL = {"image_mean": 0.5, "image_std": 0.5}
_QWEN_PIXELS = 56 * 56, 28 * 28 * 1280
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# An image processor must have these settings, if it has them at all.
_SUPPORTED = {"do_resize": True, "do_rescale": True, "do_pad": False, "do_pan_and_scan": False}
# A family has either patches of a native resolution or one size, and these stand in for what it lacks.
_UNUSED_SIZES: dict[str, Any] = {
    **dict.fromkeys(("patch_size", "merge_size", "temporal_patch_size"), 1),
    **dict.fromkeys(("min_pixels", "max_pixels", "size", "shorter_side", "tokens_per_image")),
}
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


@dataclass(frozen=True)
class VisionConfig:
    """Describes how a vision-language model turns images into tokens. Create it with `from_pretrained`."""

    model_type: str
    """The model's family, as its `config.json` names it."""
    image_token_id: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    min_pixels: int | None
    max_pixels: int | None
    size: tuple[int, int] | None
    """The height and width of every image, in a family that has one size."""
    shorter_side: int | None
    """If it is given, an image is resized to this before its centre is cut out."""
    tokens_per_image: int | None

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], *, max_pixels: int | None = None, min_pixels: int | None = None
    ) -> Self:
        """Reads the `config.json` of a model, and the settings of its image processor.

        The model may be Qwen2-VL, Qwen2.5-VL, Qwen3-VL, LLaVA or Gemma 3. transformers is not needed.

        Args:
            model: A folder, a name on the Hugging Face Hub such as `"Qwen/Qwen3-VL-2B-Instruct"`, or a URL.
            max_pixels: For the Qwen families, larger images are scaled down to this many pixels.
            min_pixels: For the Qwen families, smaller images are scaled up to this many pixels.
        """
        folder = os.fspath(model)
        if not os.path.exists(folder) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", folder):
            folder = f"hf://{folder}"
        config = _read(folder, "config.json")
        if (family := config.get("model_type")) not in _FAMILIES:
            found = f"is a {family!r} model" if config else "has no config.json"
            raise ValueError(f"{model} {found}; name a model of one of the families {', '.join(_FAMILIES)}")
        processor = _read(folder, "processor_config.json").get("image_processor")
        if not (processor := processor or _read(folder, "preprocessor_config.json")):
            raise ValueError(f"{model} has no settings for its images; save the model's processor there too")
        processor = {name: value for name, value in processor.items() if value is not None}
        if odd := [name for name, value in _SUPPORTED.items() if processor.get(name, value) != value]:
            raise ValueError(
                f"the image processor of {model} has {odd[0]}={processor[odd[0]]}, which is not supported"
            )
        if family not in _QWEN and (max_pixels, min_pixels) != (None, None):
            raise ValueError(f"{family} gives all images one size; leave out max_pixels and min_pixels")
        try:
            sizing = (
                _native_size(processor, min_pixels, max_pixels)
                if family in _QWEN
                else _fixed_size(config, processor)
            )
            image_token = config.get("image_token_id") or config["image_token_index"]
            return cls(family, image_token, **_colours(family, processor), **{**_UNUSED_SIZES, **sizing})
        except KeyError as error:
            raise ValueError(
                f"the files of {model} lack {error}, or have a form that is not supported"
            ) from None

    def tokens(self, width: int, height: int) -> int:
        """Returns the number of tokens that an image of this size takes."""
        size = checks.integer("width", width, 1, 2**31), checks.integer("height", height, 1, 2**31)
        return _native.image_tokens(self._sizing(), size)

    def _native_resolution(self) -> dict[str, Any]:
        side = self.patch_size * self.merge_size
        return {"multiple_of": side, "min_pixels": self.min_pixels, "max_pixels": self.max_pixels}

    def _sizing(self) -> dict[str, Any]:
        return {"fixed": self.tokens_per_image} if self.size else {"native": self._native_resolution()}

    def _for_core(self) -> dict[str, Any]:
        description = json.dumps(dataclasses.asdict(self))
        return {"image_token": self.image_token_id, "sizing": self._sizing(), "description": description}


def vision_of(data: _native.Data) -> VisionConfig | None:
    """Returns the configuration with which rows were packed, if they have images."""
    if data.vision is None:
        return None
    values: dict[str, Any] = json.loads(data.vision)
    return VisionConfig(
        **{**values, **{name: tuple(it) for name, it in values.items() if isinstance(it, list)}}
    )


def _read(folder: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_native.read_model_file(folder, name) or b"{}"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} in {folder} is not a JSON object ({error}); fix it") from None


def _colours(family: str, processor: dict[str, Any]) -> dict[str, Any]:
    is_gemma = family == "gemma3"
    normal = {**(_GEMMA_NORMAL if is_gemma else _CLIP_NORMAL), **processor}
    if not processor.get("do_normalize", True):
        normal = {"image_mean": 0, "image_std": 1}
    # Levels are divided by 255, so any other factor goes into the mean and the deviation.
    scale = 255 * processor.get("rescale_factor", 1 / 255)
    mean, std = (
        tuple(it / scale for it in (value if isinstance(value, list | tuple) else [value] * 3))
        for value in (normal["image_mean"], normal["image_std"])
    )
    return {
        "mean": mean,
        "std": std,
        "interpolation": _PILLOW_FILTERS[processor.get("resample", 2 if is_gemma else 3)],
    }


def _native_size(processor: dict[str, Any], least: int | None, most: int | None) -> dict[str, Any]:
    size = {**processor.get("size", {}), **processor}
    patch, merge = processor.get("patch_size", 14), processor.get("merge_size", 2)
    if most is None:
        most = size.get("max_pixels") or size.get("longest_edge") or _QWEN_PIXELS[1]
    most = checks.integer("max_pixels", most, (patch * merge) ** 2, 2**28)
    if least is None:
        least = min(most, size.get("min_pixels") or size.get("shortest_edge") or _QWEN_PIXELS[0])
    return {
        "patch_size": patch,
        "merge_size": merge,
        "temporal_patch_size": processor.get("temporal_patch_size", 2),
        "min_pixels": checks.integer("min_pixels", least, 1, most),
        "max_pixels": most,
    }


def _fixed_size(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    def sides(value: Any) -> tuple[int, int]:
        return (value, value) if isinstance(value, int) else (value["height"], value["width"])

    size = processor["size"]
    if config["model_type"] == "gemma3":
        return {"size": sides(size), "tokens_per_image": config.get("mm_tokens_per_image", 256)}
    tower = config["vision_config"]
    shorter_side = size if isinstance(size, int) else size.get("shortest_edge")
    height, width = sides(processor["crop_size"] if shorter_side else size)
    if shorter_side and (shorter_side < max(height, width) or not processor.get("do_center_crop", True)):
        raise KeyError("a centre crop that fits in the resized image")
    tokens = (height // tower["patch_size"]) * (width // tower["patch_size"]) + _CLASS_TOKENS[
        tower["model_type"]
    ]
    drops_first = config.get("vision_feature_select_strategy", "default") == "default"
    return {"size": (height, width), "shorter_side": shorter_side, "tokens_per_image": tokens - drops_first}
