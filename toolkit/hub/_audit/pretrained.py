"""Whether the library that a checkpoint's file names belong to can load it, with the config and the tokenizer."""

from __future__ import annotations

import codecs
import posixpath
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from toolkit._base.text import abridge
from toolkit.errors import CorruptFileError, MissingFileError, UnreachableError
from toolkit.hub._audit.adapter import check_adapter
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.model import Config, check_model, describes_a_model, names_an_installed_class
from toolkit.hub._checkpoint import Checkpoint, names
from toolkit.hub._checkpoint.shards import Headers
from toolkit.hub._formats import is_index_name, parse_saved_json
from toolkit.hub._index import check_index_size
from toolkit.hub._sources import Access, Source

if TYPE_CHECKING:
    from torch.nn import Module

# Only `save_pretrained` writes these, so beside them a config has been lost.
_BESIDE_A_CONFIG = {"generation_config.json", "preprocessor_config.json"}
_WRITTEN_BY = {"_diffusers_version": "diffusers", "transformers_version": "transformers"}


def check_models(
    checkpoint: Checkpoint, headers: Headers, access: Access, findings: Findings
) -> dict[str, Module | None]:
    """Check a checkpoint, or each component of a pipeline. Returns the model of each entry, where one was built."""
    models = {}
    for entry in checkpoint.entries:
        component = posixpath.relpath(posixpath.dirname(entry) or ".", checkpoint.folder or ".")
        prefix = "" if component == "." else f"{component}."
        own = {name.removeprefix(prefix): header for name, header in headers.items() if name.startswith(prefix)}
        models[entry] = check_pretrained(checkpoint.source, entry, own, access, findings)
    return models


def check_pretrained(source: Source, entry: str, headers: Headers, access: Access, findings: Findings) -> Module | None:
    """Check the checkpoint whose index or single file is `entry`. Returns its model, if one was built.

    Without `headers`, as when a shard is damaged, no model is built, since the same fault would be reported twice.
    """
    folder, file_name = posixpath.split(entry)
    library = names.library_of(file_name)
    config_name = posixpath.join(folder, names.config_of(file_name))
    try:
        config = read_config(source, config_name, findings)
    except MissingFileError:
        listing = set(source.listing(folder))
        # Trainer saves the tokenizer with a model of any class, which then has no config.
        has_tokenizer = "tokenizer_config.json" in listing and "training_args.bin" not in listing
        if "adapter_config.json" in listing:
            _check_file_name(entry, "peft", listing, findings)
        if library in ("peft", "diffusers") or (library and (has_tokenizer or listing & _BESIDE_A_CONFIG)):
            findings.add_problem(f"{config_name} is missing, so from_pretrained cannot build the model", Use.LOADING)
        elif library:
            findings.notes.append(f"there is no {config_name}, so only your own code can load these weights")
        config = None
    except UnreachableError:
        findings.notes.append(f"names and shapes were not checked, since {config_name} is not in the cache")
        config = None
    except CorruptFileError as error:
        findings.add_error(error)
        config = None
    if config and library != "peft" and config.get("transformers_weights") != file_name:
        owner = next((owner for key, owner in _WRITTEN_BY.items() if key in config), library)
        if owner and owner != library:
            _check_file_name(entry, owner, source.listing(folder), findings)
        is_untyped = "architectures" in config and not (describes_a_model(config) or config.get("auto_map"))
        if is_untyped and names_an_installed_class(config):
            findings.add_problem(f'{config_name} has no "model_type", on which the Auto classes fail', Use.LOADING)
    model, problems_before = None, len(findings.problems)
    shapes = {name: header.shape for name, header in headers.items()}
    if shapes and config is not None and library == "peft":
        check_adapter(config, config_name, shapes, access, findings)
    elif (
        shapes and config and describes_a_model(config) and (library or config.get("transformers_weights") == file_name)
    ):
        model = check_model(config, config_name, shapes, findings)
    if library and is_index_name(file_name):
        _check_index(source, entry, findings, is_model_whole=bool(model) and len(findings.problems) == problems_before)
    return model


def _check_file_name(entry: str, library: str, listing: Collection[str], findings: Findings) -> None:
    """The library that wrote a config looks for the weights beside it under a few names only."""
    name = posixpath.basename(entry)
    is_for_from_pretrained = (".safetensors" in name or ".bin" in name) and not name.startswith("pytorch_model_fsdp")
    if is_for_from_pretrained and library not in map(names.library_of, [name, *listing]):
        usual = abridge(names.NAMES_BY_LIBRARY[library], 2)
        findings.add_problem(f"{library} does not look for {entry}. Give it one of these names: {usual}")


def read_config(source: Source, name: str, findings: Findings, prevents: Use = Use.BOTH) -> Config:
    """A JSON file that a library will read. We take any encoding, and they take plain UTF-8 alone."""
    path = source.fetch(name)
    check_index_size(path.stat().st_size, name)
    data = path.read_bytes()
    config = parse_saved_json(data, name)
    is_a_librarys = posixpath.basename(name) != "config.json" or describes_a_model(config)
    if is_a_librarys and data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        findings.add_problem(
            f"{name} starts with a byte order mark (BOM), on which its loader fails. Save it as plain UTF-8", prevents
        )
    return config


def _check_index(source: Source, name: str, findings: Findings, *, is_model_whole: bool) -> None:
    index = read_config(source, name, findings)
    if not isinstance(index.get("metadata"), dict):
        findings.add_problem(f'{name} has no "metadata", on which from_pretrained fails. Add "metadata": {{}}')
    shards = sorted({shard for shard in index["weight_map"].values() if isinstance(shard, str)})
    matches = filter(None, map(names.SHARD.fullmatch, shards))
    for (_, count), listed in Counter((match["stem"], int(match["count"])) for match in matches).items():
        if listed < count and not is_model_whole:  # a shard of layers that the model does not use may be left out
            findings.add_problem(f"{name} names only {listed} of {count} shards: {abridge(shards, 3)}")
